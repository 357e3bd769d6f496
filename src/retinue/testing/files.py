"""Crew files and recordings, as text and as data."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from retinue._util import files
from retinue.kernel import MAX_PARTS, UsageError

File = str | os.PathLike[str]
MAX_BYTES = 256 * files.MIB
CHARACTERS_IN_A_PART = 100
# Only what JSON reads as a number, a boolean or null is one, so `no` and `12:30` stay text.
YAML_TYPES = {
    "null": "null|~|",
    "bool": "true|false|True|False",
    "int": r"-?(0|[1-9]\d*)",
    "float": r"-?(0|[1-9]\d*)\.\d+",
    "merge": "<<",
}


def read_text(path: File, what: str) -> str:
    return files.read_text(path, f"the {what} {os.fspath(path)!r}", MAX_BYTES)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_once_each)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"It is not valid JSON: {error}.") from None


def parse_yaml(text: str) -> Any:
    import yaml

    sizes: dict[yaml.Node, int] = {}

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers: dict[Any, Any] = {}
        parts = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            """Count parts as they are read, since a few aliases can stand for billions."""
            before = self.parts
            node: Any = super().compose_node(parent, index)
            if isinstance(node, yaml.ScalarNode):
                sizes[node] = 1 + len(node.value) // CHARACTERS_IN_A_PART
            elif isinstance(node, yaml.MappingNode) and node not in sizes:
                _once_each([(key.value, 0) for key, _ in node.value if key.id == "scalar"])
            self.parts = before + sizes.setdefault(node, self.parts - before + 1)
            # Only a node that is still being read has no end, so this alias is inside its anchor.
            if self.parts > MAX_PARTS or node.end_mark is None:
                raise UsageError(
                    f"With its aliases expanded, it has more than {MAX_PARTS:,} parts. "
                    "Check for aliases that repeat other aliases, or make it smaller."
                )
            return node

    for tag, pattern in YAML_TYPES.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"), None)
    try:
        return yaml.load(text, Loader)
    except UsageError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"It is not valid YAML: {error}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"The key {key!r} is given twice in one place. Remove one.")
        found[key] = value
    return found
