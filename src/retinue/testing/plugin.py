"""The pytest plugin. It does nothing until a test takes a fixture or the guard is turned on."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

RECORD = "--retinue-record"
GUARD = "retinue_no_live_models"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("retinue").addoption(
        RECORD, action="store_true", help="Make live calls in system tests, and record them."
    )
    parser.addini(GUARD, "Fail each test that asks a live model.", type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"live_models: this test is exempt from {GUARD}")
    if config.getini(GUARD):
        config.pluginmanager.register(_GuardAll(), "retinue-guard")


class _GuardAll:
    @pytest.fixture(autouse=True)
    def _retinue_guard(self, request: pytest.FixtureRequest) -> None:
        if not request.node.get_closest_marker("live_models"):
            request.getfixturevalue("no_live_models")


@pytest.fixture
def no_live_models(request: pytest.FixtureRequest) -> Iterator[None]:
    """Refuse each model that is not scripted, and fail the test even if it catches the refusal."""
    from retinue.kernel import InvocationContext, UsageError
    from retinue.kernel.engine import model
    from retinue.models.hosted import HostedModel
    from retinue.models.local import LocalModel
    from retinue.testing.replay import is_live

    ask, refused = model.ask_model, []

    def refusal(asked: model.Model, ctx: Any, fix: str) -> BaseException:
        in_run = isinstance(ctx, InvocationContext)
        who = repr(ctx.agent.name) if in_run else "The test"
        refused.append(
            f"{who} asked the live model {asked.name!r}. {fix}, or mark the test with live_models."
        )
        error = UsageError(refused[-1])
        return ctx._frame.run.halt(error) if in_run else error

    async def refuse(self: model.Model, request: Any, ctx: Any) -> Any:
        raise refusal(self, ctx, "A direct call of generate is not replayed. Use a ScriptedModel")

    async def guarded(asked: model.Model, question: Any, ctx: Any, **options: Any) -> Any:
        if is_live(asked):
            raise refusal(asked, ctx, "Give it a persona, a recording or a ScriptedModel")
        return await ask(asked, question, ctx, **options)

    with pytest.MonkeyPatch.context() as patch:
        if not (request.config.getoption(RECORD) and "system_test" in request.fixturenames):
            patch.setattr(model, "ask_model", guarded)
            for kind in HostedModel, LocalModel:  # Agent code may call `generate` itself.
                patch.setattr(kind, "generate", refuse)
        yield
    if refused:
        pytest.fail(refused[0], pytrace=False)


@pytest.fixture
def personas(request: pytest.FixtureRequest) -> Callable[..., dict[str, Any]]:
    """`personas("crew.yaml", editor={...})`: a crew file beside the test, with some replaced."""
    from retinue.testing.crew import load_crew

    def load(source: Any = None, /, **replaced: Any) -> dict[str, Any]:
        if isinstance(source, str | os.PathLike):
            source = request.path.parent / source
        return load_crew(source) | load_crew(replaced)

    return load


@pytest.fixture
def recording(request: pytest.FixtureRequest) -> Path:
    """This test's own recording: recordings/MODULE/TEST.jsonl, beside the test."""
    from retinue.kernel import digest

    name = request.node.nodeid.partition("::")[2].replace("::", ".")
    plain = re.sub(r"[^\w.-]", "_", name)[:100]
    stem = name if plain == name else f"{plain}{digest(name, 3)}"
    return request.path.parent / "recordings" / request.path.stem / f"{stem}.jsonl"


@pytest.fixture
def system_test(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`run_multiagent`, with files named from the test's folder, on the test's own recording.

    With --retinue-record, what a recording lacks is asked live and saved.
    """
    from retinue.testing import run_multiagent

    load, own = request.getfixturevalue("personas"), request.getfixturevalue("recording")

    def run(orchestrator: Any, counterparties: Any = None, **options: Any) -> Any:
        named = options.pop("recording", None)
        path = own if named is None else request.path.parent / named
        crew = load(counterparties)
        records = request.config.getoption(RECORD)
        if path.exists() or (named is not None and not records):
            options["recording"] = path
        if records:
            options["record"] = path
        return run_multiagent(orchestrator, crew, **options)

    return run
