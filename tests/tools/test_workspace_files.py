"""Reading, writing and editing."""

import errno
import os
import re
import tracemalloc
from contextlib import contextmanager

import pytest

from retinue import ParallelAgent
from retinue.testing import call
from retinue.tools.workspace import Workspace
from tests.support.parts import llm, run
from tests.tools.test_workspace import use


@contextmanager
def under(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 10**6
    finally:
        tracemalloc.stop()


async def edit(folder, before, old, new, **options):
    """What the model reads after an edit of a file, and the file's bytes."""
    (folder / "f").write_bytes(before)
    said = await use(folder, "fs_edit", path="f", old_string=old, new_string=new, **options)
    return said, (folder / "f").read_bytes()


async def test_what_is_written_is_read_back(tmp_path):
    root, path, text = tmp_path / "new", "a b/日本.txt", "café\n  $$5 \\1\n"
    assert "does not exist" in await use(root, "fs_read", path=path)
    assert await use(root, "fs_write", path=path, content=text) == f"Wrote 15 bytes to {path}."
    assert await use(root, "fs_read", path=path) == text

    await use(root, "fs_write", path=path, content="")
    assert await use(root, "fs_read", path=path) == f"[{path} is empty.]"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"offset": 2}, "two\nthree\n"),
        ({"limit": 3}, "one\ntwo\nthree\n"),
        ({"offset": 2, "limit": 1}, "two\n[Cut after line 2. For the rest, use offset=3.]"),
        ({"offset": 4}, "Error: offset is 4, but f ends at line 3."),
        ({"offset": 9}, "Error: offset is 9, but f ends at line 3."),
        ({"limit": 0}, "Error: offset and limit count from 1."),
    ],
)
async def test_part_of_a_file_is_read(tmp_path, arguments, said):
    (tmp_path / "f").write_text("one\ntwo\nthree\n")
    assert await use(tmp_path, "fs_read", path="f", **arguments) == said


async def test_following_the_notes_reads_the_whole_file(tmp_path):
    text = "".join(f"line {n}\n" for n in range(9000)) + "é" * 70_000 + "\n\nlast"
    (tmp_path / "f").write_text(text, "utf-8")
    workspace, place, pages = Workspace(tmp_path), {}, []
    while True:
        page, _, note = (await use(workspace, "fs_read", path="f", **place)).partition("\n[Cut ")
        assert len(page) <= 20_000
        pages.append(page + "\n" * note.startswith("after"))
        if not (place := {name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", note)}):
            break
    assert "".join(pages) == text.replace("é" * 70_000 + "\n", "é" * 20_000)


async def test_a_gigabyte_is_handled_in_little_memory(tmp_path):
    with open(tmp_path / "line", "wb") as line, open(tmp_path / "zeros", "wb") as zeros:
        line.write(b"x" * 30_000_000 + b"\n" + b"y" * 200_000)
        line.truncate(2**30)
        zeros.truncate(2**30)
    workspace = Workspace(tmp_path)
    await use(workspace, "fs_read", path="missing")  # Imports are not what is measured.

    with under(megabytes=15):
        first = await use(workspace, "fs_read", path="line")
        far = await use(workspace, "fs_read", path="line", offset=2)
        binary = await use(workspace, "fs_read", path="zeros")
        edited = await use(workspace, "fs_edit", path="line", old_string="x", new_string="y")
    assert first.startswith("x" * 20_000 + "\n[Cut within line 1") and first.endswith("offset=2.]")
    assert far.startswith("y" * 20_000)
    assert binary.startswith("Error: zeros is a binary file")
    assert edited.startswith("Error: line is over 10 MB")


async def test_a_read_ends_at_its_deadline(tmp_path):
    (tmp_path / "f").write_text("\n" * 100)
    said = await use(Workspace(tmp_path, search_timeout=1e-9), "fs_read", path="f", offset=99)
    assert said.startswith("Error: That place in f was not reached within")


async def test_a_folder_is_no_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "f").touch()
    assert "folder, not a file" in await use(tmp_path, "fs_read", path="")
    assert "folder, not a file" in await use(tmp_path, "fs_write", path="sub", content="")
    assert "names a folder" in await use(tmp_path, "fs_write", path="new/", content="")
    assert "Not a directory" in await use(tmp_path, "fs_write", path="f/g", content="")


async def test_a_write_keeps_the_mode_and_respects_it(tmp_path):
    script, locked, usual = tmp_path / "script", tmp_path / "locked", tmp_path / "usual"
    script.touch(0o750)
    locked.touch(0o444)
    usual.touch()
    await use(tmp_path, "fs_write", path="script", content="true")
    await use(tmp_path, "fs_write", path="new", content="")

    assert (script.read_text(), script.stat().st_mode & 0o777) == ("true", 0o750)
    assert (tmp_path / "new").stat().st_mode == usual.stat().st_mode
    assert "read-only" in await use(tmp_path, "fs_write", path="locked", content="x")


async def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    said = await use(tmp_path, "fs_write", path="f", content="new")

    assert said == "Error: Cannot write f: No space left on device."
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}


@pytest.mark.parametrize(
    ("mark", "encoding", "end"),
    [
        ("", "utf-8", "\n"),
        ("", "utf-8", "\r"),
        ("\ufeff", "utf-8", "\r\n"),
        ("\ufeff", "utf-16-le", "\r\n"),
        ("\ufeff", "utf-16-be", "\n"),
        ("\ufeff", "utf-32-le", "\n"),
    ],
)
async def test_an_edit_keeps_the_encoding_mark_and_line_ends(tmp_path, mark, encoding, end):
    def saved(text):
        return (mark + text.replace("\n", end)).encode(encoding)

    _, after = await edit(tmp_path, saved("a\ncafé\ntea\nz"), "é\ntea", "é\n€5\n")

    assert after == saved("a\ncafé\n€5\n\nz")
    assert await use(tmp_path, "fs_read", path="f") == "a\ncafé\n€5\n\nz"
    assert await use(tmp_path, "fs_grep", pattern=r"^(a|€5)$") == "f:1:a\nf:3:€5"


async def test_an_edit_leaves_mixed_line_ends_elsewhere_alone(tmp_path):
    before = b"a\r\nb\nc\r\nd\re\r\n"
    assert (await edit(tmp_path, before, "b\nc", "\\1\n$$"))[1] == b"a\r\n\\1\n$$\r\nd\re\r\n"
    assert (await edit(tmp_path, before, "d", "1\n2"))[1] == b"a\r\nb\nc\r\n1\r\n2\re\r\n"


async def test_an_unknown_encoding_is_reported_and_its_bytes_are_kept(tmp_path):
    assert (await edit(tmp_path, b"caf\xe9 one", "one", "two"))[1] == b"caf\xe9 two"
    said = await use(tmp_path, "fs_read", path="f")
    assert said.startswith("caf\ufffd two\n[Some bytes of f are not UTF-8")
    assert "not UTF-8, and match nothing, in: f." in await use(tmp_path, "fs_grep", pattern="café")


@pytest.mark.parametrize(
    ("before", "old", "new", "options", "words"),
    [
        (b"a", "b", "c", {}, "old_string is not in f. Read the file"),
        (b"a\n\na", "a", "b", {}, "more than once, first at lines 1 and 3"),
        (b"aaa", "aa", "b", {}, "more than once"),
        (b"a", "", "b", {}, "old_string is empty"),
        (b"a", "a", "a", {}, "are the same"),
        (b"a\0", "a", "b", {}, "binary file"),
        (b"\xff\xfea\0b", "a", "b", {}, "binary file"),
        (b"\xe9a", "é", "b", {}, "are not UTF-8"),
        (b"a\r\nb\nc", "a\nb\nc", "d", {}, "mixes kinds of line end"),
        (b"\xe9a", "a", "ü", {}, "would mix two encodings"),
        pytest.param(b"a" * 4000, "a", "b" * 4000, {"replace_all": True}, "past 10 MB", id="huge"),
    ],
)
async def test_a_doubtful_edit_changes_nothing(tmp_path, before, old, new, options, words):
    said, after = await edit(tmp_path, before, old, new, **options)
    assert said.startswith("Error: ") and words in said
    assert after == before


async def test_edits_from_parallel_branches_are_all_kept(tmp_path):
    (tmp_path / "f").write_text("".join(f"<{n}>" for n in range(16)))
    branches = [
        llm(
            f"editor{n}",
            call("fs_edit", path="f", old_string=f"<{n}>", new_string=f"[{n}]"),
            "Done",
            tools=Workspace(tmp_path).tools("fs_edit"),
        )
        for n in range(16)
    ]
    await run(ParallelAgent("editors", sub_agents=branches))
    assert (tmp_path / "f").read_text() == "".join(f"[{n}]" for n in range(16))
