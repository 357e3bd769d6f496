"""From files, modules and folders on the command line to the root agents in them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from retinue.cli.loading import import_source, load_agent, offline
from retinue.kernel import BaseAgent, UsageError, system

SKIPPED = ("_", ".", "test_", "conftest.", "setup.")
Found = tuple[BaseAgent, str]  # An agent, and how the command line would name it.


def discover(specs: Sequence[str], warn: Callable[[str], None]) -> list[BaseAgent]:
    """The agents that `specs` name, and those in the rest that no other found agent uses.

    A file of a folder that cannot be loaded is left out, and `warn` is told why.
    """
    found: list[Found] = []
    named: set[int] = set()
    for spec in specs:
        if os.path.isdir(spec):
            here = list(_in_folder(Path(spec), warn))
        elif ":" in spec and not spec.lower().endswith(".py"):
            source, _, name = spec.rpartition(":")
            known = vars(_import(source)).get(name)
            here = [(known if isinstance(known, BaseAgent) else load_agent(spec), spec)]
            named.add(id(here[0][0]))
        elif not spec.lower().endswith(".py") and ("/" in spec or os.sep in spec):
            raise UsageError(f"There is no folder {spec!r}. Check the path.")
        else:
            here = _in_module(_import(spec), spec)
        if not here:
            raise UsageError(
                f"No agent was found in {spec}. Define one at the top level of a file, outside any "
                "function: agent = LlmAgent(name=...)."
            )
        found += here
    return _roots(found, named)


def watched(specs: Sequence[str]) -> list[str]:
    """The folders that hold the code of `specs`."""
    sources = [s if os.path.exists(s) else s.rpartition(":")[0] or s for s in specs]
    folders = [s if os.path.isdir(s) else os.path.dirname(s) for s in sources]
    return sorted({os.path.abspath(f if os.path.isdir(f) else ".") for f in folders})


def _roots(found: list[Found], named: set[int]) -> list[BaseAgent]:
    reach = {id(agent): {a.identity for a in system(agent.uses()).values()} for agent, _ in found}
    roots: dict[str, Found] = {}
    for agent, place in found:
        # Agents that use each other are all roots, unless one outside their circle uses them.
        used = any(
            agent.identity in reach[id(other)] and other.identity not in reach[id(agent)]
            for other, _ in found
            if other.identity is not agent.identity
        )
        if id(agent) in named or not used:
            first, first_place = roots.setdefault(agent.name, (agent, place))
            if first is not agent:
                raise UsageError(
                    f"{first_place} and {place} are both named {agent.name!r}. Clients choose an "
                    "agent by name, so rename one, or list the files to serve."
                )
    return [agent for agent, _ in roots.values()]


def _in_folder(folder: Path, warn: Callable[[str], None]) -> Iterator[Found]:
    sys.path.insert(0, str(folder.resolve()))
    for path in _files(folder):
        _forget_namesakes(path.parent, folder)
        try:
            with offline(str(path)):  # A script among the agents must not spend anything.
                module = _import(str(path))
        except UsageError as error:
            if half := _imported(path):
                del sys.modules[half.__name__]
            warn(str(error))
        else:
            yield from _in_module(module, str(path))


def _files(folder: Path) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}. Check its rights.") from error
    for entry in entries:
        if entry.name != "__init__.py" and entry.name.startswith(SKIPPED):
            continue
        inside = [entry / "__init__.py", entry / "agent.py"] if entry.name != "tests" else []
        yield from (p for p in (entry, *inside) if p.suffix == ".py" and os.path.isfile(p))


def _forget_namesakes(here: Path, top: Path) -> None:
    """Two subfolders may each have a tools.py, and each must import its own."""
    for path in here.glob("*.py"):
        file = _file_of(sys.modules.get(path.stem))
        if file and file.parent.parent == top.resolve() and file != path.resolve():
            # Set aside and not dropped: the Studio looks among the modules for an agent's file.
            sys.modules[f"_retinue_{file.parent.name}_{path.stem}"] = sys.modules.pop(path.stem)


def _import(source: str) -> ModuleType:
    """A file that another has imported is not run twice, or its agents would be there twice."""
    return (_imported(Path(source)) if source.lower().endswith(".py") else None) or import_source(
        source
    )


def _imported(path: Path) -> ModuleType | None:
    path = path.resolve()
    stem = path.parent.name if path.stem == "__init__" else path.stem
    modules = [module for name, module in sys.modules.copy().items() if name.endswith(stem)]
    return next((module for module in modules if _file_of(module) == path), None)


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) else None


def _in_module(module: ModuleType, source: str) -> list[Found]:
    members = vars(module).items()
    return [(value, f"{source}:{key}") for key, value in members if isinstance(value, BaseAgent)]
