"""Settings, right and wrong, and a cluster with a part missing."""

import asyncio
import shutil
import ssl
import subprocess
import sys
from contextlib import suppress

import pytest

from retinue import (
    Allow,
    FunctionAgent,
    Runner,
    SessionBusy,
    SessionError,
    SessionService,
    UsageError,
)
from tests.postgres.server import PASSWORD, sql
from tests.support.in_process import retinue
from tests.support.processes import eventually, free_port
from tests.temporal import agents
from tests.temporal.conftest import working
from tests.temporal.servers import AGENTS, environment
from tests.test_docs import BLOCK, ROOT

temporal = pytest.importorskip("retinue.temporal", exc_type=UsageError)

KEY = "the-secret-key-1234"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("retinue.temporal.runner.CHECK", 0.2)


def test_what_cannot_work_is_refused_at_once(tmp_path):
    db, address = tmp_path / "a.db", "localhost:7233"
    runner = Runner(agents.echo, session_service=db)
    elsewhere = Runner(agents.desk, session_service=tmp_path / "b.db")
    for runners, options, text in [
        (runner, {}, "a list of runners"),
        ([agents.echo], {}, "a list of runners"),
        ([runner, runner], {}, "the same name"),
        ([runner, elsewhere], {}, "one store"),
        ([Runner(agents.echo)], {}, "in memory"),
        ([runner], {"slots": 0}, "slots is 0"),
        ([runner], {"drain": float("nan")}, "drain is nan"),
        ([runner], {"task_queue": ""}, "cannot be a task queue"),
    ]:
        with pytest.raises(UsageError, match=text):
            temporal.Worker(runners, temporal=address, **options)
    with pytest.raises(UsageError, match="in memory"):
        temporal.TemporalRunner(agents.echo, temporal=address, session_service=None)
    for wrong in "", "localhost", "localhost:99999", f"https://me:{KEY}@localhost:7233", None:
        with pytest.raises(UsageError, match="HOST:PORT") as refused:
            temporal.TemporalRunner(agents.echo, temporal=wrong, session_service=db)
        assert KEY not in str(refused.value)


async def test_with_no_worker_a_client_warns_and_then_gives_up(cluster, impatient, caplog):
    service = SessionService(cluster.db, wait=0.3)
    client = cluster.client(agents.echo, session_service=service)
    with pytest.raises(temporal.DispatchError, match=r"No worker takes runs.*withdrawn"):
        await client.run("Withdrawn", session_id="s")
    caplog.clear()
    job = await client.enqueue("Kept", session_id="s")
    waiting = asyncio.create_task(job.result())
    await eventually(lambda: caplog.text.count("Start `retinue worker`") >= 2)  # Past `wait`.

    async with working(cluster, agents.echo, deps="the worker's"):
        assert (await waiting).output == {"said": ["Kept"], "deps": "the worker's"}
    await service.close()


async def test_a_message_to_a_mistyped_queue_or_an_absent_temporal_is_served(cluster):
    nowhere = f"127.0.0.1:{free_port()}"
    for text, wrong in ("One", {"task_queue": "mistyped"}), ("Two", {"temporal": nowhere}):
        async with cluster.client(agents.echo, **wrong) as client:
            await client.enqueue(text, session_id="s")
    async with working(cluster, agents.echo), cluster.client(agents.echo) as client:
        assert (await client.wait("s")).output["said"] == ["One", "Two"]


async def test_a_worker_on_another_database_is_noticed(cluster, servers, impatient):
    async with (
        working(cluster, agents.echo),
        cluster.client(agents.echo, session_service=servers[0].database()) as client,
    ):
        with pytest.raises(temporal.DispatchError, match="use this database"):
            await client.run("Hello")


async def test_a_deleted_session_is_not_made_again(cluster):
    async with cluster.client(agents.echo) as client:
        job = await client.enqueue("One", session_id="s")
        await client.session_service.delete_session(session_id="s")
        async with working(cluster, agents.echo):
            with pytest.raises(SessionError, match="deleted meanwhile"):
                await job.result()
        assert await client.session_service.list_sessions() == []


async def test_a_decision_that_is_withdrawn_is_never_taken(cluster, tmp_path):
    async with cluster.client(agents.desk) as client:
        async with working(cluster, agents.desk):
            paused = await client.run(str(tmp_path), session_id="s")
        store = client.session_service.store
        header = await store.header("app", "s")
        resuming = asyncio.create_task(client.resume("s", {paused.pending[0].id: Allow()}))
        while not await store.items(header):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        resuming.cancel()
        await asyncio.wait([resuming])
        async with working(cluster, agents.desk):
            assert (await client.wait("s")).pending == paused.pending
    assert not agents.marks(tmp_path)


async def test_a_run_cannot_wait_for_its_own_session(cluster):
    async def ask_itself(ctx):
        later = await echo.enqueue("Later", session_id="s")
        for wait in lambda: echo.run("Now", session_id="s"), lambda: echo.wait("s"), later.result:
            with pytest.raises(SessionBusy, match="for ever"):
                await wait()
        return "Refused"

    agent = FunctionAgent(ask_itself)
    async with (
        cluster.client(agent) as client,
        cluster.client(agents.echo) as echo,
        working(cluster, agent, agents.echo),
        asyncio.timeout(120),
    ):
        assert (await client.run("First", session_id="s")).text == "Refused"
        assert (await echo.wait("s")).output["said"] == ["First", "Later"]


async def test_the_manuals_example_works(cluster):
    names = {}
    exec(BLOCK.search((ROOT / "docs/deployment.md").read_text())[1], names)
    names["agent"], stopping = agents.echo, asyncio.Event()
    worker = asyncio.create_task(names["work"](cluster.db, cluster.address, stopping))
    result = await names["ask"](cluster.db, cluster.address)
    stopping.set()
    await worker

    assert result.output == {"said": ["Where is order 7?"], "deps": {"region": "eu"}}


@pytest.fixture
async def behind_tls(cluster, tmp_path):
    """The address of a proxy for Temporal that demands the certificate in cert.pem."""
    if not shutil.which("openssl"):
        pytest.skip("It needs openssl.")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=t"
    command += " -addext subjectAltName=DNS:temporal.test -addext basicConstraints=CA:FALSE"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "cert.pem")
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    context.set_alpn_protocols(["h2"])
    context.verify_mode = ssl.CERT_REQUIRED
    pipes, writers = [], []

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        back, forth = await asyncio.open_connection(*cluster.address.split(":"))
        writers.extend([writer, forth])
        pipes.extend(map(asyncio.create_task, [pipe(reader, forth), pipe(back, writer)]))

    async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for writer in writers:
            writer.transport.abort()
        await asyncio.gather(*pipes)


async def test_the_namespace_tls_and_key_come_from_the_environment(
    cluster, behind_tls, tmp_path, monkeypatch
):
    from temporalio.client import Client

    monkeypatch.setenv("TEMPORAL_API_KEY", KEY)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "other")
    async with cluster.client(agents.echo, temporal=behind_tls) as client:
        with pytest.raises(temporal.DispatchError, match=r"(?i)\(.*certificate.*\)"):
            await client.connect()
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")
        for name, file in (
            ("SERVER_CA_CERT", "cert"),
            ("CLIENT_CERT", "cert"),
            ("CLIENT_KEY", "key"),
        ):
            monkeypatch.setenv(f"TEMPORAL_TLS_{name}_PATH", str(tmp_path / f"{file}.pem"))

        direct = await Client.connect(cluster.address, namespace="other")
        async with working(cluster, agents.echo, temporal=direct):
            assert (await client.run("Hello")).status == "ok"
        assert (await client._connection.client()).api_key == KEY


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"TEMPORAL_NAMESPACE": "none"}, "Namespace none is not found"),
        ({"TEMPORAL_API_KEY": KEY}, "cannot be used"),
        ({"TEMPORAL_API_KEY": KEY + "\n"}, "line break"),
        ({"TEMPORAL_TLS_CLIENT_KEY_PATH": "none.pem"}, "cannot be read"),
        ({"TEMPORAL_TLS_CLIENT_KEY_DATA": KEY}, "TEMPORAL_TLS"),
        ({"TEMPORAL_CONFIG_FILE": "broken.toml"}, "temporal.toml"),
    ],
)
async def test_a_wrong_setting_is_named_and_no_key_is_shown(
    cluster, tmp_path, monkeypatch, settings, text
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.toml").write_text(f'[profile.default]\napi_key = "{KEY}')
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    async with cluster.client(agents.echo) as client:
        with pytest.raises((temporal.DispatchError, UsageError), match=text) as raised:
            await client.run("Hello")
        assert await client.session_service.store.due("app", ["echo"], 1) == []
    assert KEY not in str(raised.value) and raised.value.__cause__ is None


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["address", "password"])
def test_serve_with_a_wrong_setting_gives_one_line(cluster, wrong):
    db = cluster.db.replace(PASSWORD, KEY) if wrong == "password" else cluster.db
    address = f"127.0.0.1:{free_port()}" if wrong == "address" else cluster.address
    command = [
        sys.executable,
        "-m",
        "retinue",
        "serve",
        "--port",
        "0",
        f"{AGENTS}:echo",
        "--db",
        db,
    ]
    done = subprocess.run(
        [*command, "--temporal", address], capture_output=True, text=True, env=environment()
    )

    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("Error: ")
    assert (f"{address} cannot be used (Connection refused)" if db == cluster.db else wrong) in line
    assert KEY not in line and PASSWORD not in line


def test_check_does_not_upgrade_a_database(cluster):
    checked = retinue("check", f"{AGENTS}:echo", "--db", cluster.db)
    assert checked.code == 1 and "would upgrade it" in checked.err
    assert not sql(cluster.db, "SELECT 1 FROM pg_namespace WHERE nspname = 'retinue'")
    retinue("run", f"{AGENTS}:parcel", "600", "--db", cluster.db)
    assert "1 fit" in retinue("check", f"{AGENTS}:parcel", "--db", cluster.db).out
