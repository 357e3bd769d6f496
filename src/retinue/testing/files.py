"""Crew files and recordings, as text and as data."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from retinue._util import files
from retinue.kernel import UsageError

File = str | os.PathLike[str]
MAX_BYTES = 256 * files.MIB
_STRAY = {
    "`": "it has a Markdown fence. Remove the lines with ```",
    "\t": "a tab cannot stand here. Use spaces, or \\t within double quotes",
    "\xa0": "this is a no-break space, as a web page gives. Type a plain one",
    **dict.fromkeys("/#", "JSON has no comments. Remove it"),
    **dict.fromkeys("'\u201c\u201d\u201e", "JSON takes only straight double quotes"),
}


def read_text(path: File, what: str) -> str:
    named = f"the {what} {os.fspath(path)!r}"
    return files.read_text(path, named, MAX_BYTES)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_once_each)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"It is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{_stray(text, error.pos) or error.msg}."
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
        stray = mark and text[mark.index : mark.index + 1]
        problem = _STRAY[stray] if stray in ("`", "\t") else error.problem
        raise UsageError(f"It is not valid YAML{place}: {problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"It is not valid YAML: {error}") from None


def _stray(text: str, place: int) -> str | None:
    """What a person probably did, for JSON to break at `place`."""
    if not text.strip():
        return "the file is empty"
    # Python 3.13 points at the comma, and earlier ones at the bracket.
    before, after = text[:place].rstrip(), text[place:]
    if re.match(r",\s*[]}]", before[-1:] + after) or re.match(r",\s*[]}]", after):
        return "a comma cannot follow the last item. Remove it"
    return _STRAY.get(after[:1])


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"The key {key!r} is given twice in one place. Remove one.")
        found[key] = value
    return found
