"""Finding files and lines."""

import asyncio
import os
import random
import re

import pytest

from retinue.tools.workspace import Workspace
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.grep import grep
from retinue.tools.workspace.root import RootFolder
from tests.tools.test_workspace import use
from tests.tools.test_workspace_files import under

FILES = {
    ".git/config": "hay\n",
    ".hidden": "hay\n",
    "app/[id]/page.ts": "hay\n",
    "main.py": "import os\n\nprint('Needle (1)')\n",
    "src/deep/util.py": "hay\nneedle",
    "src/lib.c": "needle\n",
}


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project [old]"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "src/deep/up").symlink_to("..")
    return root


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*", ".git/ .hidden app/ main.py src/"),
        ("**/*.py", "main.py src/deep/util.py"),
        ("**/" * 50 + "*.c", "src/lib.c"),
        ("./src/**/*.{c,py}", "src/deep/util.py src/lib.c"),
        ("src/**", "src/deep/ src/deep/up/ src/deep/util.py src/lib.c"),
        ("app/[id]/*", "app/[id]/page.ts"),
        ("**/config", "No matches."),
        (".git/**", ".git/config"),
        ("main.py", "main.py"),
        ("ROOT/m??n.*", "main.py"),
        ("missing/*", "No matches."),
    ],
)
async def test_glob(project, pattern, found):
    said = await use(project, "fs_glob", pattern=pattern.replace("ROOT", str(project)))
    assert said.split() == found.split()


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({"pattern": "ne+dle"}, "src/deep/util.py:2:needle\nsrc/lib.c:1:needle"),
        ({"pattern": "needle", "path": "src/deep"}, "src/deep/util.py:2:needle"),
        ({"pattern": "needle", "path": "**/*.c"}, "src/lib.c:1:needle"),
        ({"pattern": "^$", "path": "main.py"}, "main.py:2:"),
        ({"pattern": "hay", "path": "app/[id]"}, "app/[id]/page.ts:1:hay"),
        (
            {"pattern": "needle (", "literal": True, "ignore_case": True},
            "main.py:3:print('Needle (1)')",
        ),
        ({"pattern": r"(im)(port) \w"}, "main.py:1:import os"),
        ({"pattern": "thread"}, "No matches."),
    ],
)
async def test_grep(project, arguments, found):
    assert await use(project, "fs_grep", **arguments) == found


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("fs_grep", {"pattern": "needle ("}, "no regular expression: missing )"),
        ("fs_grep", {"pattern": "a", "path": "srd"}, "No file matches srd"),
        ("fs_glob", {"pattern": "{a,b}" * 30}, "over 100 patterns"),
        ("fs_glob", {"pattern": "*", "skip": -1}, "cannot be negative"),
    ],
)
async def test_a_bad_search_is_explained(project, tool, arguments, words):
    said = await use(project, tool, **arguments)
    assert said.startswith("Error: ") and words in said


@pytest.mark.parametrize(("tool", "pattern"), [("fs_glob", "*"), ("fs_grep", "word")])
async def test_following_the_notes_gives_every_match(tmp_path, tool, pattern):
    names = [f"file-{n:02}" for n in range(15)]
    for name in names:
        (tmp_path / name).write_text("word")
    workspace, found, more = Workspace(tmp_path, max_output=100), [], ["0"]
    while more:
        said = await use(workspace, tool, pattern=pattern, skip=int(more[0]))
        assert len(said.partition("\n[")[0]) <= 100
        found += re.findall(r"file-\d+", said)
        more = re.findall(r"skip=(\d+)", said)
    assert found == names


async def test_line_numbers_hold_far_into_a_file(tmp_path):
    (tmp_path / "f").write_bytes(b"some\x0chay\r\n" * 50_000 + b"needle\r\n")
    assert await use(tmp_path, "fs_grep", pattern="needle$") == "f:50001:needle"
    assert await use(tmp_path, "fs_read", path="f", offset=50_001) == "needle\n"


@pytest.mark.parametrize(
    "odd", [b"crlf\r\n", b"x" * 200_000 + b"\n", "\ufeff\u00e9\n".encode()], ids=len
)
async def test_line_numbers_hold_where_a_large_file_stops_being_plain(tmp_path, odd):
    half = b"some hay\n" * 70_000 + b"needle\n"
    (tmp_path / "f").write_bytes(half + odd + half[:-1])
    assert await use(tmp_path, "fs_grep", pattern="needle$") == "f:70001:needle\nf:140003:needle"


async def test_grep_says_what_it_did_not_search(tmp_path):
    (tmp_path / "line").write_text("x" * 5000 + "needle" + "x" * 30_000_000 + "\nneedle")
    with open(tmp_path / "zeros", "wb") as zeros:
        zeros.truncate(2**30)
    assert "Error: zeros is a binary" in await use(tmp_path, "fs_grep", pattern="a", path="zeros")

    with under(megabytes=15):
        said = await use(tmp_path, "fs_grep", pattern="needle")
    assert said.splitlines() == [
        f"line:1:{'x' * 100}needle{'x' * 194} [part of a long line, from column 4901]",
        "line:2:needle",
        "[Lines were searched only to column 1000000 in: line.]",
        "[Not text, so not searched: zeros.]",
    ]


async def test_an_endless_match_is_stopped_while_other_work_goes_on(tmp_path):
    (tmp_path / "easy").write_text("aa")
    (tmp_path / "hard").write_text("a" * 100 + "!")
    endless = asyncio.create_task(use(tmp_path, "fs_grep", pattern="(a+)+$"))
    other = asyncio.create_task(use(tmp_path, "fs_grep", pattern="!"))

    assert (await asyncio.wait([endless, other], return_when="FIRST_COMPLETED"))[0] == {other}
    said = await endless
    assert said.startswith("Error: The pattern took too long or too much memory on hard.")
    assert said.endswith("Found until then:\neasy:1:aa")


@pytest.mark.parametrize(("tool", "pattern"), [("fs_glob", "**"), ("fs_grep", "hay")])
async def test_a_search_ends_at_its_deadline(project, tool, pattern):
    said = await use(Workspace(project, search_timeout=1e-9), tool, pattern=pattern)
    assert said.startswith("Error: The search stopped after")


async def test_a_folder_that_cannot_be_listed_is_named(project, monkeypatch):
    def scandir(fd, real=os.scandir):  # A mode would not stop root.
        if "lib.c" in os.listdir(fd):
            raise PermissionError
        return real(fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        said = await use(project, "fs_glob", pattern="**/*.py")
    assert said == "main.py\n[Could not be read: src.]"


@pytest.mark.parametrize("ignore_case", [False, True])
def test_skipping_files_loses_no_match(tmp_path, ignore_case):
    lines = ["Needle", "hay stack", "\u212ain", "\u017fun", "caf\u00e9 au", "ac", "abbc", "x-ray"]
    for number, line in enumerate(lines):
        (tmp_path / f"{number}.txt").write_text(f"\n{line}\r\n", "utf-8")
    patterns = [
        "needle|hay",
        "(?i)NEEDLE",
        "(?i:needle)",
        "kin|sun",
        "ab*c",
        "(hay)? ?au",
        "\u00c9",
    ]
    patterns += ["(?x) hay [ ] s", "(?!hay)(ac|ray)$", "^(|zzz)x", "(?-i:N)eedle"]
    for pattern in patterns:
        search = re.compile(pattern, re.IGNORECASE if ignore_case else 0).search
        wanted = [f"{n}.txt:2:{line}" for n, line in enumerate(lines) if search(line)]
        options = {"ignore_case": ignore_case, "skip": 0, "cap": 9999}
        found = grep(RootFolder(tmp_path), pattern, ".", Deadline(60), **options)
        assert found == ("\n".join(wanted) or "No matches."), pattern


def test_random_patterns_match_as_re_does(tmp_path):
    rng = random.Random(7)
    letters = "aabbkKs01 .-_\u00e9\u212a\u0663\u4e2d"
    lines = ["".join(rng.choices(letters, k=rng.randrange(12))) for _ in range(600)]
    files = {"a": "utf-8", "b": "utf-8", "c": "utf-8-sig", "d": "utf-16"}
    for name, encoding in files.items():
        (tmp_path / name).write_text("\n".join(lines), encoding, newline="\r\n" * (name == "b"))
    atoms = [*"abks01 .\u00e9\u4e2d", r"\d", r"\w", r"\s", r"\.", "[ab]", "[^a]", "[a\u00e9]"]
    atoms += ["(ab|k0)", "(?:a|1 )", "(?i:k)", "(?-i:s)"]

    def piece():
        if rng.random() < 0.1:
            return rng.choice(["^", "$", r"\b", "(?=a)", "(?<!b)", "|"])
        return rng.choice(atoms) + rng.choice(["", "", "", "", "+", "*", "?", "{2}", "{2,3}?"])

    for _ in range(60):
        pattern, ignore_case = (
            "".join(piece() for _ in range(rng.randint(2, 5))),
            rng.random() < 0.4,
        )
        search = re.compile(pattern, re.IGNORECASE * ignore_case).search
        found = [f"{n}:{line}" for n, line in enumerate(lines, 1) if search(line)]
        wanted = "\n".join(f"{name}:{each}" for name in files for each in found)
        options = {"ignore_case": ignore_case, "skip": 0, "cap": 10**6}
        said = grep(RootFolder(tmp_path), pattern, ".", Deadline(60), **options)
        assert said == (wanted or "No matches."), pattern
