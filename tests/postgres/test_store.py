"""What is particular to PostgreSQL: its URL, its tables, its connections and its news."""

import asyncio
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from retinue import (
    Allow,
    FunctionAgent,
    LlmAgent,
    RunCancelled,
    Runner,
    SessionService,
    StoreError,
    UsageError,
)
from tests.cli import agents as cli_agents
from tests.postgres.server import PASSWORD, sql
from tests.sessions.agents import Gate, counter, desk
from tests.sessions.test_feed import Speller
from tests.support.command import advised, fails, retinue, succeeds
from tests.support.processes import python

CONNECTIONS = (
    "SELECT count(*) FROM pg_stat_activity"
    " WHERE datname = current_database() AND application_name = 'retinue'"
)


async def refusal(url, kind=StoreError):
    """All that a log would show of the error."""
    with pytest.raises(kind) as caught:
        async with Runner(counter, session_service=url) as runner:
            await runner.run("Add")
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "place",
    [
        "postgresql://ann:hush@hush@127.0.0.1/desk",
        "postgresql://ann:hush/hush@127.0.0.1/desk",
        "postgresql://ann:hush?hush@127.0.0.1/desk",
        "postgresql://ann:hush%zz@127.0.0.1/desk",
        "postgresql://ann:hush%ff@127.0.0.1/desk",
        "postgresql://ann:hush\0@127.0.0.1/desk",
        "postgresql://ann:hush/desk",
        "postgresql://ann:hush@[::1/desk",
        "postgresql://127.0.0.1?password=hush@hush",
        "postgresql://127.0.0.1/desk?password=hush&hush",
        "postgresql://127.0.0.1/desk&password=hush",
        "postgresql://127.0.0.1/desk?pasword=hush",
        "postgresql://ann:hush@127.0.0.1/desk?pool_size=2",
        "postgresql://ann:hush@127.0.0.1/desk?pool_size=many",
        "postgresql:/ann:hush@127.0.0.1/desk",
        "postgresql+psycopg://ann:hush@127.0.0.1/desk",
        "jdbc:postgresql://127.0.0.1/desk?password=hush",
        " postgresql://ann:hush@127.0.0.1/desk",
        "host=127.0.0.1 password=hush",
        b"postgresql://ann:hush@127.0.0.1/desk",
        Path("postgresql://ann:hush@127.0.0.1/desk"),
    ],
)
def test_a_malformed_url_is_refused_and_not_shown(place):
    with pytest.raises(UsageError) as caught:
        SessionService(place)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


async def test_a_wrong_url_is_explained_without_its_password(server, url):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for wrong, fact in [
            (url.replace(PASSWORD, f"not-{PASSWORD}"), "password authentication failed"),
            (url.replace(f":{PASSWORD}", "") + f"?password=not-{PASSWORD}", "password auth"),
            (server.url("nowhere"), 'database "nowhere" does not exist'),
            (server.url(port=unused.getsockname()[1]), "Connection refused"),
            (url + "?sslmode=sometimes", "sslmode"),
            (url + "?connect_timeout=soon", "connect_timeout"),
        ]:
            told = await refusal(wrong)
            assert fact in told
            assert PASSWORD not in told


async def test_spellings_of_one_url_have_one_location_with_no_password(server, url, open_store):
    name, encoded = url.rpartition("/")[2], PASSWORD.replace("-", "%2D")
    for spelling in [
        url.replace("postgresql", "postgres"),
        url.replace("postgresql", "PostgreSQL").replace(PASSWORD, encoded) + "?pool_size=3",
        f"postgresql:///{name}?host=127.0.0.1&port={server.port}&user=retinue&password={PASSWORD}",
    ]:
        store = open_store(spelling)
        assert await store.headers("app") == []
        assert store.location == f"postgresql://127.0.0.1:{server.port}/{name}"


def test_a_missing_extra_names_its_command():
    code = (
        "import sys, retinue; sys.modules['psycopg'] = None; retinue.SessionService('postgres://')"
    )
    done = python(code)
    assert "pip install '.[postgres]'" in done.stderr.splitlines()[-1]


async def test_a_newer_format_is_refused(url, open_store):
    await open_store().headers("app")
    sql(url, "UPDATE retinue.format SET version = 99")
    assert "has format 99" in await refusal(url)
    assert sql(url, "SELECT count(*) FROM retinue.sessions") == [(0,)]


async def test_another_programs_tables_are_left_alone(url):
    sql(url, "CREATE SCHEMA retinue; CREATE TABLE retinue.batches (theirs int)")
    assert "Another program made it" in await refusal(url)
    assert sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'retinue'") == [
        ("batches",)
    ]


async def test_a_database_that_cannot_serve_says_why(server, url):
    latin = server.database("TEMPLATE template0 ENCODING 'LATIN1'")
    assert "has the encoding LATIN1" in await refusal(latin)
    async with Runner(counter, session_service=url) as runner:
        await runner.run("Add")
    read_only = url + "?options=-c%20default_transaction_read_only%3Don"
    assert "Give the URL of the primary" in await refusal(read_only)


async def test_a_plain_role_needs_only_its_schema(url):
    sql(url, f"CREATE ROLE plain LOGIN PASSWORD '{PASSWORD}'")
    plain = url.replace("//retinue:", "//plain:")
    assert "GRANT CREATE ON DATABASE" in await refusal(plain)
    sql(url, "CREATE SCHEMA retinue AUTHORIZATION plain")
    async with Runner(counter, session_service=plain) as runner:
        assert (await runner.run("Add")).text == "1"


async def test_a_server_with_one_connection_to_spare_serves_runs_and_cancels(url, open_store):
    sql(url, f"CREATE ROLE frugal LOGIN CONNECTION LIMIT 1 PASSWORD '{PASSWORD}'")
    sql(url, "CREATE SCHEMA retinue AUTHORIZATION frugal")
    store, gate = open_store(url.replace("//retinue:", "//frugal:")), Gate()
    held = asyncio.create_task(Runner(gate.agent, session_service=store).run("Go", session_id="s"))
    await gate.reached.wait()
    runner = Runner(counter, session_service=store)
    results = await asyncio.gather(*(runner.run("Add") for _ in range(5)))
    assert [result.text for result in results] == ["1"] * 5
    assert await Runner(gate.agent, session_service=open_store()).cancel("s")
    with pytest.raises(RunCancelled):
        await held


async def test_a_commit_past_the_limit_is_refused(open_store, monkeypatch):
    monkeypatch.setattr("retinue.sessions.postgres.writes.MAX_COMMIT", 1000)
    service = SessionService(open_store())
    for key in "own", "user:shared":
        with pytest.raises(StoreError, match="the limit is 1,000"):
            await service.create_session(state={key: "x" * 1000})
    assert await service.list_sessions() == []


async def test_a_strict_default_isolation_changes_nothing(url, open_store):
    name = url.rpartition("/")[2]
    sql(url, f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    runners = [Runner(counter, session_service=open_store()) for _ in range(4)]
    results = await asyncio.gather(*(runner.run("Add", session_id="s") for runner in runners))
    assert sorted(result.text for result in results) == ["1", "2", "3", "4"]


@pytest.mark.parametrize("missing", ["min", "max"])
async def test_a_missing_commit_is_noticed(missing, url, open_store):
    runner = Runner(counter, session_service=open_store())
    for _ in range(2):
        await runner.run("Add", session_id="s")
    which = f"SELECT {missing}(records) FROM retinue.batches"
    sql(url, f"DELETE FROM retinue.batches WHERE records = ({which})")
    with pytest.raises(StoreError, match="is damaged"):
        await runner.session_service.get_session(session_id="s")
    assert await runner.session_service.delete_session(session_id="s")


@pytest.mark.parametrize("options", ["", "TEMPLATE template0 ENCODING 'SQL_ASCII'"])
async def test_any_text_survives(options, server, open_store):
    text, name = "nul \0 \x1e\n\r\u2028 🙂 '\"\\ %s $1", "é🙂 '; %s \\"

    async def keep(ctx):
        ctx.state[f"user:{text}"] = ctx.state[text] = text
        return text

    url, names = server.database(options), {"user_id": name * 20, "session_id": name}
    await Runner(FunctionAgent(keep), session_service=open_store(url)).run(text, **names)
    service = SessionService(open_store(url))
    session = await service.get_session(**names)
    assert session.state == {f"user:{text}": text, text: text}
    assert [message.text for message in session.messages] == [text, text]
    assert [each.id for each in await service.list_sessions(user_id=name * 20)] == [name]


async def test_a_paused_session_moves_from_sqlite(open_store, tmp_path):
    paid = []
    async with Runner(desk(paid.append), session_service=tmp_path / "desk.db") as old:
        paused = await old.run("Refund \0", session_id="s", state={"user:tier": "gold"})
        export = await old.session_service.export_session(session_id="s")
    new = Runner(desk(paid.append), session_service=open_store())
    await new.session_service.import_session(export)
    assert [each.pending for each in await new.session_service.list_pending()] == [paused.pending]
    result = await new.resume("s", {paused.pending[0].id: Allow()})
    assert (result.text, result.state, paid) == ("Paid 5", {"user:tier": "gold"}, [5])


async def test_many_live_runs_share_three_connections_which_close_frees(url):
    everyone = asyncio.Barrier(101)

    async def wait(ctx):
        await everyone.wait()
        await everyone.wait()
        return "through"

    async with Runner(FunctionAgent(wait), session_service=f"{url}?pool_size=3") as runner:
        jobs = await asyncio.gather(*(runner.submit("Wait") for _ in range(100)))
        await everyone.wait()
        assert 1 <= sql(url, CONNECTIONS)[0][0] <= 3
        await everyone.wait()
        assert {(await job.result()).text for job in jobs} == {"through"}
    async with asyncio.timeout(30):
        while sql(url, CONNECTIONS) != [(0,)]:
            await asyncio.sleep(0.01)


async def test_a_store_that_is_idle_disconnects_and_works_again(url, open_store, monkeypatch):
    monkeypatch.setattr("retinue.sessions.postgres.link.IDLE", 0)
    store = open_store()
    assert await store.headers("app") == []
    async with asyncio.timeout(30):
        while sql(url, CONNECTIONS) != [(0,)]:
            await asyncio.sleep(0.05)
    assert await store.headers("app") == []


async def test_deltas_reach_a_follower_on_another_store(open_store):
    gate, deltas = asyncio.Event(), ["a", "\0", "🙂" * 9000, "a", "a"]

    class Model(Speller):
        async def generate(self, request, ctx):
            for delta in deltas:
                ctx.emit(delta)
            return await super().generate(request, ctx)

    runner = Runner(LlmAgent("a", model=Model(".", gate)), session_service=open_store())
    heard = ""
    async with SessionService(open_store()).follow(session_id="s") as feed, asyncio.timeout(60):
        job = await runner.submit("Spell", session_id="s")
        async for event in feed.events(until=job.result()):
            heard += event.text if event.kind == "text_delta" else ""
            if heard.endswith("."):
                gate.set()
    assert (heard, event.kind) == ("".join(deltas) + ".", "run_end")


@pytest.mark.slow
def test_the_command_line_takes_a_url_and_never_prints_its_password(url, tmp_path, monkeypatch):
    shutil.copy(cli_agents.__file__, tmp_path)
    monkeypatch.chdir(tmp_path)
    paused = retinue("run", "agents.py:payer", "Refund", "--db", url, "--session", "s")
    assert paused.returncode == 3
    assert PASSWORD not in paused.stdout + paused.stderr
    export = succeeds("sessions", "export", "s", "--db", url)
    succeeds("sessions", "delete", "s", "--db", url)
    assert succeeds("sessions", "import", "-", "--db", url, stdin=export) == "s\n"
    for wrong, code in (url.replace("@", "x@"), 1), (f"host=127.0.0.1 password={PASSWORD}", 2):
        assert PASSWORD not in fails(code, "sessions", "list", "--db", wrong)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    succeeds(*advised(paused.stderr, "(?i:allow|approve)[^:\n]*"))
    assert sql(url, "SELECT status FROM retinue.sessions ORDER BY id") == [("ok",)]


async def test_a_process_that_is_out_of_threads_says_so_and_recovers(open_store, monkeypatch):
    def refuse(work):
        raise RuntimeError("can't start new thread")

    store = open_store()
    with monkeypatch.context() as patch:
        patch.setattr("retinue.sessions.postgres.link._portal.start", refuse)
        with pytest.raises(StoreError, match="out of files or threads"):
            await store.header("app", "s")
    assert await store.header("app", "s") is None


def test_a_program_that_ends_while_it_holds_a_session_prints_nothing(url):
    code = f"""
import asyncio, retinue
async def main():
    service = retinue.SessionService({url!r})
    assert await service.store.acquire(await service.start("app", "user"), print)
asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
