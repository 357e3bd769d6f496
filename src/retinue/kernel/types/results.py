"""What a tool returned, as the data and media that a model reads."""

from __future__ import annotations

from typing import Any

from retinue.kernel.types.jsonable import to_jsonable
from retinue.kernel.types.media import Media


def read_result(result: Any) -> tuple[Any, tuple[Media, ...]]:
    """The JSON form of `result`, and the media in it. What cannot be read raises `StateError`."""
    result, media = _split_media(result)
    return to_jsonable(result, lenient=True), media


def _split_media(result: Any) -> tuple[Any, tuple[Media, ...]]:
    """A tool's result with each `Media` that it is or lists replaced by its label, and those."""
    if isinstance(result, Media):
        return f"Attached: {result.label}", (result,)
    if isinstance(result, (list, tuple)) and (media := [m for m in result if isinstance(m, Media)]):
        return [_split_media(x)[0] if isinstance(x, Media) else x for x in result], tuple(media)
    return result, ()
