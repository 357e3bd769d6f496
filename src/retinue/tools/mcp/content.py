"""A server's result as a tool's."""

from __future__ import annotations

from base64 import b64decode
from typing import Any

from mcp import types

from retinue.kernel import Media, ToolError, as_text
from retinue.tools.mcp.endpoint import MAX_ANSWER, McpEndpoint, NoResult


def read_content(result: types.CallToolResult, endpoint: McpEndpoint) -> Any:
    """The text, else the structured content, in a list with any images and PDFs."""
    parts = [_read(block) for block in result.content]
    media = [part for part in parts if isinstance(part, Media)]
    said: Any = "\n".join(part for part in parts if isinstance(part, str))
    if not said and result.structured_content is not None:
        said = result.structured_content
    if len(as_text(said)) > MAX_ANSWER:
        raise NoResult(endpoint.explain(f"answered with over {MAX_ANSWER >> 20} MiB"))
    if result.is_error:
        raise ToolError(endpoint.mask(as_text(said)) or "The tool failed, and gave no reason.")
    if not media:
        return said
    return [said, *media] if said else media


def _read(block: types.ContentBlock) -> str | Media:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}]({block.uri})"
    if not isinstance(block, types.EmbeddedResource):
        return _media(block.data, block.mime_type)
    if isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return _media(block.resource.blob, block.resource.mime_type)


def _media(data: str, mime_type: str | None) -> str | Media:
    try:
        return Media.from_bytes(b64decode(data))
    except ValueError:
        # The call has worked, and an error would invite the model to make it again.
        return f"[Left out: {mime_type or 'data'} that is too large, or no image or PDF.]"
