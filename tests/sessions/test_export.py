import asyncio
import json

import pytest

from retinue import (
    AgentError,
    Allow,
    FunctionAgent,
    ParallelAgent,
    Runner,
    SessionError,
    SessionService,
    StateConflict,
    StoreError,
    UsageError,
)
from retinue.sessions.export import dump
from tests.sessions.agents import desk


@pytest.fixture
async def export():
    """A session with a finished run and a paused one."""
    runner = Runner(desk(lambda amount: None))
    state = {"note": "ação 🙂 \u2028 \r\n", "user:tier": "gold"}
    paused = await runner.run("Refund", session_id="s", state=state)
    await runner.resume("s", {paused.pending[0].id: Allow()})
    await runner.run("Again", session_id="s")
    return await runner.session_service.export_session(session_id="s")


async def test_a_paused_session_moves_between_stores_and_resumes(service, export):
    imported = await service.import_session(export)
    assert imported == await service.get_session(session_id="s")
    assert imported.state == {"note": "ação 🙂 \u2028 \r\n", "user:tier": "gold"}
    again = await service.export_session(session_id="s")
    assert again.split("\n")[1:] == export.split("\n")[1:]

    await service.delete_session(session_id="s")
    for home in service, SessionService():
        await home.import_session(again, session_id="copy")
        paid = []
        runner = Runner(desk(paid.append), session_service=home)
        result = await runner.resume("copy", {imported.pending[0].id: Allow()})
        assert (result.text, paid) == ("Paid 5", [5])


async def test_an_import_replaces_nothing(service, export):
    await service.create_session(session_id="s", state={"user:tier": "tin"})
    with pytest.raises(SessionError, match="exists already"):
        await service.import_session(export)
    assert (await service.import_session(export, session_id="t")).state["user:tier"] == "tin"
    await service.delete_session(session_id="t")
    moved = await service.import_session(export, app_name="other", user_id="bob")
    assert (moved.app_name, moved.user_id, moved.state["user:tier"]) == ("other", "bob", "gold")


async def test_an_export_cut_at_any_byte_is_refused(service, export):
    data = export.encode().removesuffix(b"\n")
    for length in range(len(data)):
        with pytest.raises(StoreError, match=r"cut short"):
            await service.import_session(data[:length])
    assert await service.list_sessions() == []
    assert (await service.create_session()).state == {}


@pytest.mark.parametrize(
    ("old", "new", "fact"),
    [
        ('"amount":5', '"amount":9', "does not match its checksum"),
        ('"value":"gold"', '"value":"iron"', "does not match"),
        ('"retinue":2', '"retinue":99', "format 99.*Upgrade"),
        ('"retinue":2', '"other":1', "not an exported session"),
    ],
)
async def test_a_changed_export_is_refused(service, export, old, new, fact):
    assert old in export
    with pytest.raises(StoreError, match=fact):
        await service.import_session(export.replace(old, new))
    assert await service.list_sessions() == []


async def test_an_export_is_json_lines_and_survives_a_windows_editor(service, export):
    assert all(type(json.loads(line)) is dict for line in export.encode().splitlines())
    saved = (export + "\n").replace("\n", "\r\n").encode("utf-8-sig")
    assert (await service.import_session(saved)).status == "paused"


async def test_a_path_is_not_an_export(service, path):
    with pytest.raises(UsageError, match="Read the file first"):
        await service.import_session(path)


async def test_an_import_sets_no_app_key(service):
    runner = Runner(FunctionAgent(lambda ctx: ctx.state.get("app:test_mode", "off"), name="a"))
    await runner.run("Hi", session_id="s", state={"app:test_mode": "on", "user:tier": "gold"})
    await service.import_session(await runner.session_service.export_session(session_id="s"))
    assert (await service.create_session()).state == {"user:tier": "gold"}


@pytest.mark.parametrize("since", ["nothing", "approved", "approved, and went on", "cancelled"])
@pytest.mark.parametrize("run_id", [None, "mine"])
async def test_a_second_copy_of_an_unfinished_run_is_refused(service, since, run_id):
    runner = Runner(desk(lambda amount: None), session_service=service)
    (item,) = (await runner.run("Refund", session_id="s", run_id=run_id)).pending
    export = await service.export_session(session_id="s")
    if "approved" in since:
        await runner.resume("s", {item.id: Allow()})
    if "went on" in since:
        await runner.run("Again", session_id="s")
    if since == "cancelled":
        await runner.cancel("s")
    for names in {"session_id": "t"}, {"app_name": "b"}, {"session_id": "t", "user_id": "bob"}:
        with pytest.raises(SessionError, match=r"session 's'.*second copy"):
            await service.import_session(export, **names)
    await service.delete_session(session_id="s")
    await runner.run("Another session's run by that id", session_id="other", run_id=run_id)
    assert (await service.import_session(export, session_id="t")).pending == [item]


async def test_one_of_several_racing_imports_wins(open_store, export):
    services = [SessionService(open_store()) for _ in range(6)]
    imports = [each.import_session(export, app_name=f"{n}") for n, each in enumerate(services)]
    outcomes = await asyncio.gather(*imports, return_exceptions=True)
    assert sum("second copy" in str(outcome) for outcome in outcomes) == 5
    for each in services:
        await each.close()


async def test_a_finished_session_is_copied_freely_and_its_copy_counts_as_the_first(
    service, export
):
    runner = Runner(desk(lambda amount: None), session_service=service)
    await runner.resume("s", {(await service.import_session(export)).pending[0].id: Allow()})
    finished = await service.export_session(session_id="s")
    for session_id in "tu":
        await service.import_session(finished, session_id=session_id)
    await service.delete_session(session_id="s")
    with pytest.raises(SessionError, match="second copy"):
        await service.import_session(export)


@pytest.mark.parametrize("went_further", [False, True])
async def test_a_run_that_a_newer_message_closed_is_copied_only_from_its_end(service, went_further):
    exports = []

    @FunctionAgent
    async def trip(ctx):
        if ctx.message == "Book":
            await ctx.step("hotel", lambda: "booked")
            while (await service.read(*await service.list_sessions())).run().pending():
                await asyncio.sleep(0)
            exports.append(await service.export_session(session_id="s"))
            if went_further:
                await ctx.step("train", lambda: "booked")
            raise ValueError("No flights")

    runner = Runner(trip, session_service=service)
    with pytest.raises(AgentError):
        await runner.run("Book", session_id="s")
    with pytest.raises(SessionError, match="second copy"):
        await service.import_session(exports[0], session_id="t")
    await runner.run("Never mind", session_id="s")
    if not went_further:
        assert (await service.import_session(exports[0], session_id="t")).status == "crashed"
    with pytest.raises(SessionError, match="second copy"):
        await service.import_session(exports[0], session_id="u")


async def test_closing_a_run_that_crashed_in_a_parallel_reports_conflicting_changes():
    def bump(name):
        async def work(ctx):
            ctx.state["n"] += len(name)

        return FunctionAgent(work, name=name)

    service = SessionService()
    with pytest.raises(StateConflict):
        runner = Runner(
            ParallelAgent("both", sub_agents=[bump("a"), bump("bb")]), session_service=service
        )
        await runner.run("go", session_id="s", state={"n": 1})
    header = await service.require("app", "user", "s")
    records = list((await service.read(header)).records())
    last = max(n for n, record in enumerate(records) if getattr(record, "key", "") == "0.1")
    other = Runner(FunctionAgent(lambda ctx: str(ctx.state["n"]), name="both"))
    await other.session_service.import_session(dump(header, records[: last + 1], {}))
    result = await other.run("again", session_id="s")
    assert result.text == "1" and "'n': two of its branches" in result.warnings[0]
