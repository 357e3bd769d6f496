"""What the model may write, in the notation of llguidance, which llama.cpp enforces."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

HEADER = "%llguidance {}\n"
# With free whitespace, a small model can write it for ever. Lenient: skip a keyword that cannot
# be enforced, such as uniqueItems, and keep the rest.
JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}

# Text that does not begin as one more action.
PROSE = HEADER + r"start: /[^\s{][\s\S]*/"


def one_of(texts: Iterable[str]) -> str:
    return HEADER + "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)


def fitting(schema: dict[str, Any], *, prefix: str = "") -> str:
    """`prefix`, then JSON that fits `schema`."""
    value = json.dumps({**closed(schema), "x-guidance": JSON_STYLE})
    return f"{HEADER}start: {json.dumps(prefix) if prefix else ''} value\nvalue: %json {value}"


def closed(schema: Any) -> Any:
    """`schema`, with no keys allowed but those that it names. A small model makes others up."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        result.setdefault("additionalProperties", False)
    return result
