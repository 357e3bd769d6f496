"""Crew files and recordings, as text and as data."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from retinue.kernel.decoding import MIB, decode, read_bytes
from retinue.kernel.errors import UsageError

File = str | os.PathLike[str]
MAX_BYTES = 256 * MIB


def read_text(path: File, what: str) -> str:
    named = f"the {what} {os.fspath(path)!r}"
    return decode(read_bytes(path, named, MAX_BYTES), named)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_once_each)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"It is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        ) from None
    except RecursionError:
        raise UsageError("It is nested too deeply.") from None


def parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Only what JSON reads as a number, boolean or null is one: `no` and `12:30` are text."""

        yaml_implicit_resolvers: dict[Any, Any] = {}

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _once_each([(key.value, 0) for key, _ in node.value if isinstance(key.value, str)])
            return super().construct_mapping(node, deep)

    for tag, pattern in (
        ("null", "null|~|"),
        ("bool", "true|false|True|False"),
        ("int", r"-?(0|[1-9]\d*)"),
        ("float", r"-?(0|[1-9]\d*)\.\d+"),
        ("merge", "<<"),
    ):
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"), None)
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UsageError(f"It is not valid YAML{place}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"It is not valid YAML: {error}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"The key {key!r} is given twice in one place. Remove one.")
        found[key] = value
    return found
