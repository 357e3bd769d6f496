"""`retinue new`: a small working project."""

import os
import shlex
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument

from retinue.cli import options
from retinue.cli.render import output
from retinue.cli.render.text import safe
from retinue.kernel import UsageError

# Each template ends in .in, so that git, pytest and the linters do not take it for our own.
TEMPLATE = Path(__file__).parents[1] / "template"
FILES = (
    ".env.example",
    ".gitignore",
    "README.md",
    "agent.py",
    "pytest.ini",
    "tests/test_agent.py",
)
NEXT = """\
Wrote a project in {folder}. Next:

  cd {place}
  pytest                  # needs no model and no key
  cp .env.example .env    # then choose a model in it
  retinue run agent.py "Order 7 came broken. Can I have my money back?"

README.md has the rest."""


def new(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Made if it is not there.")],
    as_json: options.Json = False,
) -> None:
    """Write a small working project. Nothing is overwritten."""
    if not folder:
        raise UsageError("FOLDER is empty. Name one, or give . for the working directory.")
    root = Path(folder)
    if taken := _in_the_way(root):
        raise UsageError(
            f"The project would replace {', '.join(repr(str(path)) for path in taken)}, so "
            "nothing was written. Name a new folder, or move what is there."
        )
    _write(root)
    place = f"./{root}" if folder.startswith("-") else root.as_posix()
    text = NEXT.format(folder=folder, place=shlex.quote(place))
    output.write_either(as_json, {"folder": safe(folder), "files": FILES}, text)


def _in_the_way(root: Path) -> list[Path]:
    paths = [root / name for name in FILES]
    folders = {parent for path in paths for parent in path.parents if not os.path.isdir(parent)}
    return sorted(path for path in {*paths, *folders} if os.path.lexists(path))


def _write(root: Path) -> None:
    """Write every file or none, so that the command can be given again after a failure."""
    with ExitStack() as undo:
        for name in FILES:
            path, content = root / name, (TEMPLATE / f"{name}.in").read_bytes()
            try:
                for folder in reversed(path.parents):
                    if not folder.is_dir():
                        folder.mkdir()
                        undo.callback(_remove, folder)
                with path.open("xb") as file:  # A file may have appeared since the check.
                    undo.callback(_remove, path)
                    file.write(content)
            except OSError as error:
                raise output.cannot_write(repr(str(path)), error) from error
        undo.pop_all()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()
