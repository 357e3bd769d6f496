"""A server's tools and results as ours."""

from __future__ import annotations

from base64 import b64decode
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
from mcp import types

from retinue.kernel import Media, ToolError, as_text, received_media
from retinue.tools.mcp.endpoint import MAX_ANSWER, ListedTool, McpEndpoint, McpListing, NoResult

MAX_DESCRIPTION = 10_000  # Characters. Every request to the model carries them all.


def read_listing(tools: list[types.Tool], instructions: str) -> McpListing:
    # A tool that must be run as a task could only fail, since this client starts none.
    usable = [t for t in tools if not (t.execution and t.execution.task_support == "required")]
    return McpListing(list(map(_read_tool, usable)), capped(instructions))


def _read_tool(tool: types.Tool) -> ListedTool:
    hints = tool.annotations or types.ToolAnnotations()
    return ListedTool(
        tool.name,
        capped(tool.description or tool.title or ""),
        # Some providers refuse an object that has no properties.
        {"type": "object", "properties": {}} | _with_capped_descriptions(tool.input_schema),
        read_only=bool(hints.read_only_hint),
        idempotent=bool(hints.idempotent_hint),
    )


def capped(text: str) -> str:
    if len(text) <= MAX_DESCRIPTION:
        return text
    return f"{text[:MAX_DESCRIPTION]}\n[Cut after {MAX_DESCRIPTION:,} of {len(text):,} characters.]"


def _with_capped_descriptions(schema: Any, key: str = "") -> Any:
    if isinstance(schema, dict):
        return {name: _with_capped_descriptions(part, name) for name, part in schema.items()}
    if isinstance(schema, list):
        return [_with_capped_descriptions(part) for part in schema]
    return capped(schema) if key == "description" and isinstance(schema, str) else schema


def read_content(result: types.CallToolResult, endpoint: McpEndpoint) -> Any:
    """The text, and any structured content that says more, in a list with any files."""
    parts = [_read(block) for block in result.content]
    media = [part for part in parts if isinstance(part, Media)]
    texts = [part for part in parts if isinstance(part, str)]
    said: Any = "\n".join(texts)
    if (data := result.structured_content) is not None and not _repeats(data, result, texts):
        data = _without_files(data, {item.data: item.label for item in media}) if media else data
        said = f"{said}\n{as_text(data)}" if said else data
    if len(as_text(said)) > MAX_ANSWER:
        raise NoResult(endpoint.explain(f"answered with over {MAX_ANSWER >> 20} MiB"))
    if result.is_error:
        raise ToolError(endpoint.mask(as_text(said)) or "The tool failed, and gave no reason.")
    if not media:
        return said
    return [said, *media] if said else media


def _repeats(data: Any, result: types.CallToolResult, texts: list[str]) -> bool:
    """Whether `data` is the content once more, perhaps under one key, as the SDKs wrap it."""
    if not result.content:
        return False
    blocks = [b.model_dump(mode="json", by_alias=True, exclude_none=True) for b in result.content]
    parsed = [_parsed(text) for text in texts]
    forms = [blocks, texts, parsed, *texts, *parsed]
    inner = list(data.values()) if isinstance(data, dict) else []
    return data in forms or data == {} or (len(inner) == 1 and inner[0] in forms)


def _parsed(text: str) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    return text


def _without_files(data: Any, labels: dict[str, str]) -> Any:
    """`data` with a label in place of each file's base64, which is of no use to a model."""
    if isinstance(data, dict):
        return {key: _without_files(part, labels) for key, part in data.items()}
    if isinstance(data, list):
        return [_without_files(part, labels) for part in data]
    return labels.get(data, data) if isinstance(data, str) else data


def _read(block: types.ContentBlock) -> str | Media:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}]({block.uri})"
    if not isinstance(block, types.EmbeddedResource):
        return _media(block.data, "", block.mime_type or "")
    if isinstance(resource := block.resource, types.TextResourceContents):
        return resource.text
    name = unquote(str(resource.uri).partition("?")[0].rpartition("/")[2])
    return _media(resource.blob, name, resource.mime_type or "")


def _media(data: str, name: str, mime_type: str) -> str | Media:
    try:
        return received_media(b64decode(data), name, mime_type)
    except ValueError:
        # An error would invite the model to make the call again.
        label = name or mime_type[:80] or "a file"
        return f"[Left out: {label}, which is too large or not base64.]"
