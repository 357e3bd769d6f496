"""Importing the user's code, and saying why that failed."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from retinue.cli.errors import LIBRARIES, origin
from retinue.kernel import RetinueError, UsageError, choices

FORMS = "Give AGENT as file.py, file.py:name, module:name, or a folder that holds agent.py."
MOVE_SCRIPT = 'Move what it does as a script under `if __name__ == "__main__":`.'


def is_file(source: str) -> bool:
    return source.lower().endswith(".py")


def import_source(source: str) -> ModuleType:
    """The module of a file, of a dotted name, or of the agent.py in a folder."""
    is_package = source.isidentifier() and os.path.isfile(os.path.join(source, "__init__.py"))
    if not is_package and os.path.isfile(inner := os.path.join(source, "agent.py")):
        source = inner
    if is_file(source):
        if not os.path.isfile(source):
            nearby = sorted(str(path) for path in Path(source).parent.glob("*.py"))
            fix = choices(source, nearby) if nearby else "Check the path and the working directory."
            raise UsageError(f"There is no file {source!r}. {fix}")
    elif not all(part.replace("-", "_").isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is no Python file, module or folder of agents. {FORMS}")
    try:
        if is_file(source):
            return _import_file(Path(source).resolve())
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(_explain(source, error)) from error


def set_aside_namesakes(here: Path, top: Path) -> None:
    """Two subfolders of `top` may each have a tools.py, and each must import its own."""
    for path in here.glob("*.py"):
        file = _file_of(sys.modules.get(path.stem))
        if file and file.parent.parent == top.resolve() and file != path.resolve():
            # Kept under another name, so that naming the file later does not run it twice.
            sys.modules[f"_retinue_{file.parent.name}_{path.stem}"] = sys.modules.pop(path.stem)


def checkpoint(source: str) -> Callable[[], None]:
    """A function that forgets the user's modules that are imported from here on."""
    modules, path = set(sys.modules), sys.path.copy()
    own = source.partition(".")[0]  # This package is the user's even if it is installed.

    def restore() -> None:
        for name in set(sys.modules) - modules:
            file = str(getattr(sys.modules[name], "__file__", None) or "")
            package = name.partition(".")[0]
            installed = package == "retinue" or file.startswith(LIBRARIES) or "-packages" in file
            if is_file(file) and (package == own or not installed):
                del sys.modules[name]
        sys.path[:] = path

    return restore


def _import_file(path: Path) -> ModuleType:
    top, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    # A file that another has imported is not run again, or its agents would be there twice.
    for name, module in sys.modules.copy().items():
        if name.endswith(path.stem if parts else top.name) and _file_of(module) == path:
            return module
    while (top / "__init__.py").is_file() and top.name.isidentifier():
        top, parts = top.parent, [top.name, *parts]
    sys.path.insert(0, str(path.parent))
    if top != path.parent and _is_free(parts[0], top):  # In a package, for relative imports.
        sys.path.insert(0, str(top))
        return importlib.import_module(".".join(parts))
    # Under its own name if that is free, so that a sibling which imports it gets the same agents.
    name = f"_retinue_{path.stem}" if path.stem in sys.modules else path.stem
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) else None


def _is_free(package: str, folder: Path) -> bool:
    """Whether no module has that name, but for the package in `folder` itself."""
    paths = getattr(sys.modules.get(package), "__path__", ())
    return package not in sys.modules or any(Path(p).resolve() == folder / package for p in paths)


def _explain(source: str, error: BaseException) -> str:
    start, place = f"Cannot load {source}", origin(error)
    match error:
        case SyntaxError():
            place = f" ({error.filename}, line {error.lineno})" if error.lineno else place
            return (
                f"{start}: it is not valid Python: {error.msg}{place}. "
                "Correct the code, and save it as UTF-8."
            )
        case RetinueError():
            return f"{start}{place}: {error}"
        case SystemExit():
            return f"{start}: it exits when it is imported{place}. {MOVE_SCRIPT}"
        case ModuleNotFoundError(name=str(name)):
            if not place and f"{source}.".startswith(f"{name}."):
                return f"There is no module {source!r} here or among the installed ones. {FORMS}"
            return (
                f"{start}: it imports {name!r}, which is not installed{place}. "
                f"Check the spelling, or install its package for {sys.executable}."
            )
    return (
        f"{start}: importing it raised {type(error).__name__}: {str(error).rstrip('.')}{place}. "
        "Correct that, or pass --debug for the traceback."
    )
