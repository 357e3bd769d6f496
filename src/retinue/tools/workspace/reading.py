"""One page of a file, in the same memory whatever the file's size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TextIO

from retinue._util.text import UNDECODED
from retinue.kernel import ToolError
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.root import Root, explained
from retinue.tools.workspace.text import decoded, legible, next_block, noted, undecoded


def read(
    root: Root,
    path: str,
    deadline: Deadline,
    *,
    offset: int,
    column: int,
    limit: int | None,
    encoding: str,
    cap: int,
) -> str:
    if min(offset, column, 1 if limit is None else limit) < 1:
        raise ToolError("offset, column and limit count from 1.")
    text = ""
    with explained("read", path), decoded(root.open(root.resolve(path)), path, encoding) as file:
        blocks = _from_line(_blocks(file, path, deadline), offset, path)
        for block in _from_column(blocks, column, offset):
            text += block
            if len(text) > cap:
                break
    if not text:
        return noted("", f"{path} is empty.")
    page, rest = _cut(text, offset, column, limit, cap)
    # No note on a cut gives so small a column. It may be a slip, and the rest looks like a line.
    start = f"Line {offset} is shown from column {column}." if 1 < column <= cap else ""
    return noted(legible(page), undecoded(path) if UNDECODED.search(page) else "", start, rest)


def _blocks(file: TextIO, path: str, deadline: Deadline) -> Iterator[str]:
    while block := next_block(file, path):
        if deadline.passed:
            raise ToolError(
                f"That place in {path} was not reached within {deadline.seconds:g} s. "
                "Read nearer to the start, or cut the part out with a command."
            )
        yield block


def _from_line(blocks: Iterator[str], offset: int, path: str) -> Iterator[str]:
    line, block = 1, ""
    for block in blocks:
        ends = block.count("\n")
        if line + ends >= offset and (rest := block.split("\n", offset - line)[-1]):
            yield rest
            yield from blocks
            return
        line += ends
    if offset > 1:
        last = line - (block[-1:] in ("\n", ""))
        raise ToolError(f"offset is {offset}, but {path} ends at line {last}.")


def _from_column(blocks: Iterator[str], column: int, offset: int) -> Iterator[str]:
    skip = column - 1
    for block in blocks:
        if "\n" in block[:skip]:
            break
        if skip < len(block):
            yield block[skip:]
            yield from blocks
            return
        skip -= len(block)
    if column > 1:
        raise ToolError(f"Line {offset} ends before column {column}.")


def _cut(text: str, offset: int, column: int, limit: int | None, cap: int) -> tuple[str, str]:
    """The whole lines of `text` that fit, or part of the first, and how to get the rest."""
    page = text[:cap]
    if limit is not None and page.count("\n") >= limit:
        page = page[: len(page) - len(page.split("\n", limit)[-1])]
    if page == text:
        return page, ""
    if "\n" not in page:
        return page, (
            f"Cut within line {offset}. For the rest, use offset={offset}, column={column + cap}."
        )
    following = offset + page.count("\n")
    return (
        page[: page.rindex("\n") + 1],
        f"Cut after line {following - 1}. For the rest, use offset={following}.",
    )
