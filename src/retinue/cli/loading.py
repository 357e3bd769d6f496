"""From AGENT on the command line to an agent."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from retinue._util.text import decode, split_mark
from retinue.cli.errors import origin
from retinue.kernel import BaseAgent, RetinueError, UsageError, choices, system

FORMS = "Give AGENT as file.py, file.py:name, module:name, or a folder that holds agent.py."
BADLY_SAVED = (
    r"^source code .*null bytes|^\(unicode error\) 'utf-8'|^Non-UTF-8|^invalid or missing enc"
)


def load_agent(spec: str) -> BaseAgent:
    """The agent that `file.py[:name]`, `module[:name]` or `folder[:name]` names.

    With no name it is `agent`, else `root_agent`, else the one agent that no other uses.
    """
    source, colon, name = spec.rpartition(":")
    if not colon or spec.lower().endswith(".py"):  # The colon of a drive is part of the path.
        source, name = spec, ""
    members = vars(import_source(source))
    agents = {key: value for key, value in members.items() if isinstance(value, BaseAgent)}
    if not name:
        return _root(source, agents)
    if name in agents:
        return agents[name]
    if name in members:
        raise UsageError(
            f"{spec} is a {type(members[name]).__name__}, not an agent. Name a variable that holds "
            f"one. {choices('', agents)}"
        )
    raise UsageError(f"{source} has no variable {name!r}. {choices(name, agents)}")


@contextmanager
def offline(spec: str) -> Iterator[None]:
    """While `spec` is imported, a run that it starts reaches no live model or remote agent."""
    from retinue.kernel import Hooks, RunContext, observers
    from retinue.testing.recording import Recording
    from retinue.testing.replay import Replay

    replay = Replay(Recording(), live=False, live_tools=True)

    def guard(run: RunContext) -> None:
        run.hooks = Hooks(*(a + b for a, b in zip(Hooks.of([replay]), run.hooks, strict=True)))

    observers.append(guard)
    try:
        yield
    except UsageError:
        if not replay.misses:
            raise
    finally:
        observers.remove(guard)
    if replay.misses:
        raise UsageError(
            f"Cannot load {spec}: it asks a live model when it is imported. "
            'Move what it does as a script under `if __name__ == "__main__":`.'
        )


def _root(source: str, agents: dict[str, BaseAgent]) -> BaseAgent:
    if not agents:
        raise UsageError(
            f"{source} defines no agent at its top level. "
            "Add one outside any function: agent = LlmAgent(name=...)."
        )
    for name in "agent", "root_agent":
        if name in agents:
            return agents[name]
    used = {id(other) for agent in agents.values() for other in system(agent.uses()).values()}
    roots = {id(agent): name for name, agent in agents.items() if id(agent) not in used}
    if len(roots) == 1:
        return agents[roots.popitem()[1]]
    candidates = ", ".join(f"{source}:{name}" for name in roots.values() or agents)
    raise UsageError(f"{source} has several agents that could be the root. Name one: {candidates}")


def import_source(source: str) -> ModuleType:
    if _is_project(source):
        source = os.path.join(source, "agent.py")
    is_file = source.lower().endswith(".py")
    if is_file and not os.path.isfile(source):
        nearby = sorted(str(path) for path in Path(source).parent.glob("*.py"))
        fix = choices(source, nearby) if nearby else "Check the path and the working directory."
        raise UsageError(f"There is no file {source!r}. {fix}")
    if not is_file and not all(part.replace("-", "_").isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is neither a Python file nor a module. {FORMS}")
    try:
        if is_file:
            return _import_file(Path(source).resolve())
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(_explain(source, error)) from error


def _is_project(source: str) -> bool:
    """Whether `source` is a folder with agent.py, and not the name of a package."""
    package = source.isidentifier() and os.path.isfile(os.path.join(source, "__init__.py"))
    return os.path.isfile(os.path.join(source, "agent.py")) and not package


class _Loader(SourceFileLoader):
    """Also takes UTF-16, which PowerShell saves and Python does not read."""

    def source_to_code(self, data: Any, path: Any, **options: Any) -> CodeType:  # type: ignore[override]
        # With no mark, the file's own coding line may name another encoding.
        source = decode(data, "it") if split_mark(data)[0] else data
        return super().source_to_code(source, path, **options)


def _import_file(path: Path) -> ModuleType:
    top, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (top / "__init__.py").is_file() and top.name.isidentifier():
        top, parts = top.parent, [top.name, *parts]
    sys.path.insert(0, str(path.parent))
    if top != path.parent and _is_free(parts[0], top):  # In a package, for relative imports.
        sys.path.insert(0, str(top))
        return importlib.import_module(".".join(parts))
    # Under its own name if that is free, so that a sibling which imports it gets the same agents.
    name = f"_retinue_{path.stem}" if path.stem in sys.modules else path.stem
    spec = spec_from_file_location(name, path, loader=_Loader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_free(package: str, folder: Path) -> bool:
    """Whether no module has that name, but for the package in `folder` itself."""
    paths = getattr(sys.modules.get(package), "__path__", ())
    return package not in sys.modules or any(Path(p).resolve() == folder / package for p in paths)


def _explain(source: str, error: BaseException) -> str:
    start, place = f"Cannot load {source}", origin(error)
    # Before 3.11.4, a NUL is a ValueError.
    if isinstance(error, SyntaxError | ValueError) and re.search(BADLY_SAVED, str(error)):
        where = getattr(error, "filename", None) or "it, or a file that it imports,"
        return (
            f"{start}: {where} is not UTF-8. It was probably saved as UTF-16 or Windows-1252. "
            "Save it as UTF-8."
        )
    if isinstance(error, SyntaxError):
        place = f" ({error.filename}, line {error.lineno})" if error.lineno else ""
        return f"{start}: it is not valid Python: {error.msg}{place}. Correct the code."
    if isinstance(error, RetinueError):
        return f"{start}{place}: {error}"
    if isinstance(error, SystemExit):
        return (
            f"{start}: it exits when it is imported{place}. "
            'Move what it does as a script under `if __name__ == "__main__":`.'
        )
    if isinstance(error, ModuleNotFoundError) and error.name:
        if not place and f"{source}.".startswith(f"{error.name}."):
            return f"There is no module {source!r} here or among the installed ones. {FORMS}"
        return (
            f"{start}: it imports {error.name!r}, which is not installed{place}. "
            f"Check the spelling, or install its package for {sys.executable}."
        )
    return (
        f"{start}: importing it raised {type(error).__name__}: {str(error).rstrip('.')}{place}. "
        "Correct that, or pass --debug for the traceback."
    )
