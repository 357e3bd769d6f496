"""A run as a pytest file, which replays the session up to that run's end."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from retinue.analysis.messages import messages_in
from retinue.kernel import RunLog, SessionLog, UsageError, digest, reply_of, to_jsonable
from retinue.sessions import Header, export

# Whatever comes from a run or a file name enters only as a `repr`, and so cannot become code.
FILE = '''\
"""A conversation saved from the Retinue Studio.

It runs today's agents against the recorded answers of models, tools, steps and people, so it needs
no key. It fails if a request, the route, an approval or any turn's reply has changed.
"""

{imports}
from pathlib import Path

import pytest

from retinue.testing import run_multiagent

SOURCE = {source!r}


def {name}(agent, recording, no_live_models):
    report = run_multiagent(agent, recording=recording)

    {verdict}
    assert [(message.frm, message.to) for message in report.messages] == {route!r}
    assert report.outputs == {outputs!r}


@pytest.fixture
def agent(monkeypatch):
    folders = [*Path(__file__).resolve().parents, Path.cwd()]
    found = [folder / SOURCE for folder in folders if (folder / SOURCE).exists()]
    assert found, f"There is no {{SOURCE}}. Move this file into its project, or edit SOURCE."
{paths}{load}    return vars(module)[{variable!r}]


@pytest.fixture
def recording(tmp_path):
    path = tmp_path / "recording.jsonl"
    path.write_text("\\n".join(RECORDING), encoding="utf-8")
    return path


# An exported session, with the whole conversation and its state. Read it before you commit it.
# ruff: noqa: E501
# fmt: off
RECORDING = [
{lines}]
'''
# Postponed annotations and forward references are resolved through `sys.modules`.
LOAD_FILE = """\
    spec = importlib.util.spec_from_file_location("saved_agent", found[0])
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
"""


def as_test(
    sources: Mapping[str, str], header: Header, log: SessionLog, number: int
) -> tuple[str, str]:
    """The name and text of a file that tests a session's runs, up to the run `number`."""
    runs = log.runs(0, number + 1)
    _check_replayable(runs)
    anonymous = header.replace(app_name="app", user_id="user", id="saved")
    recording = export.dump(anonymous, log.records(0, log.end_of(number)), {})
    root = runs[0].start.agent
    if root not in sources:
        raise UsageError(
            f"A test cannot import {root!r}, since the server was not told where it is defined. "
            f"Pass create_app(sources={{{root!r}: 'file.py:variable'}}), or use `retinue serve`."
        )
    source, _, variable = sources[root].rpartition(":")
    path, module = _locate(source)
    if top := len(module) - 1:  # A file in a package may have relative imports.
        imports, dotted = "import importlib", ".".join(module).removesuffix(".__init__")
        load = f"    module = importlib.import_module({dotted!r})\n"
    else:
        imports, load = "import importlib.util\nimport sys", LOAD_FILE
    messages = [message for run in runs for message in messages_in(run)]
    route = [(m.frm, m.to) for m in messages if (m.frm, m.to) != ("user", root)]
    # A model that named an unknown agent and then corrected itself would be judged broken.
    healthy = not any(message.unknown for message in messages)
    words = re.findall(r"[a-z0-9]+", runs[-1].start.message[:200].lower())
    # A message in another script leaves few such words or none, so the run's id tells it apart.
    suffix = [] if words and runs[-1].start.message.isascii() else [digest(runs[-1].id)[:6]]
    name = "_".join(["test", "_".join(words[:6])[:60] or "conversation", *suffix])
    here, searched = Path.cwd().resolve(), {Path(folder).resolve() for folder in sys.path}
    # The folders that the agent's file may import from. The last is searched first.
    above = [n for n, p in enumerate(path.parents) if p in searched and p.is_relative_to(here)]
    levels = sorted({top, *(n for n in above if n > top)}, reverse=True)
    return f"{name}.py", FILE.format(
        imports=imports,
        variable=variable,
        source=(path.relative_to(here) if path.is_relative_to(here) else path).as_posix(),
        name=name,
        paths="".join(f"    monkeypatch.syspath_prepend(found[0].parents[{n}])\n" for n in levels),
        load=load,
        verdict="report.assert_healthy()"
        if healthy
        else "assert not (report.error or report.problems), report",
        route=route,
        outputs=[to_jsonable(reply_of(run, {}).output, lenient=True) for run in runs],
        lines="".join(f"    {line!r},\n" for line in recording.split("\n")[:-1]),
    )


def _check_replayable(runs: Sequence[RunLog]) -> None:
    for number, run in enumerate(runs, 1):
        if run.status != "ok":
            raise UsageError(
                f"Turn {number} did not finish, and a test replays every turn "
                "up to the one that you save. Resume it, save an earlier turn, or fork before it."
            )
        if run.start.agent != runs[0].start.agent:
            raise UsageError(
                f"Turn {number} went to another agent than turn 1, and a test has one root. "
                "Save an earlier turn, or start a new chat."
            )


def _locate(source: str) -> tuple[Path, list[str]]:
    """The file of `source`, a path or a module, and the names from its top package down to it."""
    if source.lower().endswith(".py"):
        path = Path(source).resolve()
        packages = takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)
        return path, [*reversed([folder.name for folder in packages]), path.stem]
    spec = find_spec(source) if source else None
    if not (spec and spec.origin):
        raise UsageError(f"There is no module {source!r}. Give a source as 'file.py:variable'.")
    inside = ["__init__"] if spec.submodule_search_locations else []
    return Path(spec.origin).resolve(), [*source.split("."), *inside]
