import json

import pytest

from retinue import Allow, Runner, SessionError, SessionService, StoreError, UsageError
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
        ('"shared":{"user:tier":"gold"', '"shared":{"user:tier":"iron"', "does not match"),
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
