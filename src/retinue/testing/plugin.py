"""The pytest plugin, which does nothing until a test takes a fixture or the guard is turned on."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest

RECORD = "--retinue-record"
LIVE_TOOLS = "--retinue-live-tools"
GUARD = "retinue_no_live_models"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("retinue")
    group.addoption(RECORD, action="store_true", help="Ask live models, and record system tests.")
    group.addoption(LIVE_TOOLS, action="store_true", help="Let system tests run tools and steps.")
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
    from retinue.kernel import Hooks, InvocationContext, Model, UsageError, chosen_model
    from retinue.models.bridge import PydanticAIModel
    from retinue.models.hosted import HostedModel
    from retinue.models.local import LocalModel
    from retinue.runner.override import Override, intercepting
    from retinue.testing.replay.filter import ask_instead, is_live

    # A system test's hooks must be installed first, so that the guard sees the model they chose.
    from retinue.testing.system import watch  # noqa: F401

    refused: list[str] = []

    def refuse(asked: Model | str | None, ctx: Any, fix: str) -> NoReturn:
        in_run = isinstance(ctx, InvocationContext)
        name = asked.name if isinstance(asked, Model) else asked or os.environ.get("RETINUE_MODEL")
        refused.append(
            f"{repr(ctx.agent.name) if in_run else 'The test'} asked the live model {name!r}. "
            f"{fix}, or mark the test with live_models."
        )
        if in_run:
            ctx.abort(UsageError(refused[-1]))
        raise UsageError(refused[-1])

    async def generate(self: Model, request: Any, ctx: Any) -> Any:
        refuse(self, ctx, "A direct call of generate is not replayed. Use a ScriptedModel")

    async def guard(ctx: InvocationContext, request: Any, call_next: Any) -> Any:
        if is_live(asked := await chosen_model(ctx)):
            refuse(asked, ctx, "Give it a persona, a recording or a ScriptedModel")
        return await ask_instead(ctx, asked, request, call_next)

    if request.config.getoption(RECORD) and "system_test" in request.fixturenames:
        yield
        return
    override = Override(innermost=Hooks(model=(guard,)))
    with pytest.MonkeyPatch.context() as patch, intercepting(lambda *_: override):
        # Agent code may call `generate` itself.
        for kind in HostedModel, LocalModel, PydanticAIModel:
            patch.setattr(kind, "generate", generate)
        yield
    if refused:
        pytest.fail(refused[0], pytrace=False)


@pytest.fixture
def personas(request: pytest.FixtureRequest) -> Callable[..., dict[str, Any]]:
    """`personas("crew.yaml", editor={...})`: a crew file beside the test, with some replaced."""
    from retinue.testing.system.inputs import load_crew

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
        if request.config.getoption(LIVE_TOOLS):
            options["live_tools"] = True
        return run_multiagent(orchestrator, crew, **options)

    return run
