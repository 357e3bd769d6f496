"""Settings, right and wrong, and a cluster with a part missing."""

import asyncio
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from retinue import FunctionAgent, Runner, SessionBusy, SessionError, SessionService, UsageError
from retinue.sessions import Header
from tests.postgres.server import PASSWORD
from tests.support.processes import eventually, free_port
from tests.temporal import agents
from tests.temporal.conftest import at_gate, working
from tests.temporal.servers import AGENTS, environment
from tests.test_docs import BLOCK, ROOT

temporal = pytest.importorskip("retinue.temporal", exc_type=UsageError)

KEY = "the-secret-key-1234"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("retinue.temporal.job.FIRST_CHECK", 0.1)
    monkeypatch.setattr("retinue.temporal.job.UNBLOCK_TIMEOUT", 60)


def test_what_cannot_work_is_refused_at_once(tmp_path):
    db, address = tmp_path / "a.db", "localhost:7233"
    runner = Runner(agents.echo, session_service=db)
    elsewhere = Runner(agents.desk, session_service=tmp_path / "b.db")
    for runners, options, text in [
        (runner, {}, "a list of runners"),
        ([agents.echo], {}, "a list of runners"),
        ([runner, runner], {}, "the same name"),
        ([runner, elsewhere], {}, "share one store"),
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


@pytest.mark.parametrize("how", ["give up", "stop", "cancel", "unseen"])
@pytest.mark.parametrize("place", ["first", "behind a run"])
async def test_a_request_to_a_mistyped_queue_does_not_block_its_session(
    cluster, tmp_path, impatient, monkeypatch, how, place
):
    from retinue.temporal.job import Cluster

    service = SessionService(cluster.db, wait=0.3)
    wrong = cluster.client(agents.echo, task_queue="mistyped", session_service=service)
    async with (
        working(cluster, agents.echo, agents.steps),
        cluster.client(agents.echo) as client,
        cluster.client(agents.steps) as steps,
        asyncio.timeout(120),
    ):
        ahead = place != "first" and await steps.submit(str(tmp_path), session_id="s")
        stuck = await wrong.enqueue("Stuck", session_id="s")
        for message in "One", "Two":
            await client.enqueue(message, session_id="s")
        if ahead:
            (tmp_path / "open").touch()
            await ahead.result()
        if how == "cancel":
            assert await client.cancel("s")
        elif how == "unseen":  # As when Temporal is away at the time.
            with monkeypatch.context() as patch:
                patch.setattr(Cluster, "unblock", lambda *_: asyncio.sleep(0))
                await stuck.stop()
        else:
            if how == "give up":
                hasty = cluster.client(agents.echo, session_service=service)
                with pytest.raises(temporal.DispatchError, match="queue 'mistyped'"):
                    await hasty.run("Withdrawn", session_id="s")
            await stuck.stop()
        said = (await client.run("Last", session_id="s")).output["said"]
    await service.close()

    assert said[bool(ahead) :] == (["Last"] if how == "cancel" else ["One", "Two", "Last"])


async def test_a_request_that_is_given_up_leaves_no_workflow(cluster, impatient):
    from temporalio.client import Client, WorkflowExecutionStatus

    service = SessionService(cluster.db, wait=0.3)
    with pytest.raises(temporal.DispatchError, match="withdrawn"):
        await cluster.client(agents.echo, session_service=service).run("Hello")
    (header,) = await service.list_sessions()
    await service.close()

    handle = (await Client.connect(cluster.address)).get_workflow_handle(f"retinue-{header.uid}")
    assert (await handle.describe()).status == WorkflowExecutionStatus.TERMINATED


async def test_waiting_in_another_namespace_does_not_stop_a_run(
    cluster, tmp_path, impatient, monkeypatch
):
    from temporalio.client import Client

    from retinue.temporal.job import RemoteJob

    other, checks, check = (
        await Client.connect(cluster.address, namespace="other"),
        [],
        RemoteJob._check,
    )

    async def counted(job, **options):
        checks.append(await check(job, **options))

    async with (
        working(cluster, agents.steps),
        cluster.client(agents.steps) as client,
        cluster.client(agents.steps, temporal=other) as astray,
    ):
        job = await client.submit(str(tmp_path))
        await at_gate(tmp_path)
        monkeypatch.setattr(RemoteJob, "_check", counted)
        waiting = asyncio.create_task(astray.wait(job.session_id))
        await eventually(lambda: checks or waiting.done())
        (tmp_path / "open").touch()
        assert (await waiting).text == "done"


async def test_a_worker_on_another_database_is_noticed(cluster, servers, impatient, caplog):
    async with (
        working(cluster, agents.echo),
        cluster.client(agents.echo, session_service=servers[0].database()) as client,
    ):
        with pytest.raises(temporal.DispatchError, match="workers use this database"):
            await client.run("Hello")
    assert "uses another database" in caplog.text


async def test_a_session_has_a_limit_and_a_deleted_one_is_not_made_again(cluster, monkeypatch):
    monkeypatch.setattr("retinue.temporal.tickets.MAX_WAITING", 1)
    async with cluster.client(agents.echo) as client:
        job = await client.enqueue("One", session_id="s")
        with pytest.raises(SessionBusy, match="1 requests waiting"):
            await client.enqueue("Two", session_id="s")
        await client.session_service.delete_session(session_id="s")
        async with working(cluster, agents.echo):
            with pytest.raises(SessionError, match="deleted meanwhile"):
                await job.result()
        assert await client.session_service.list_sessions() == []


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


async def test_a_worker_erases_old_requests_and_errors(cluster, tmp_path):
    cluster.db = tmp_path / "sessions.db"  # On one machine, SQLite serves too.
    async with cluster.client(agents.echo) as client:
        store, apps = client.session_service.store, ["retinue:errors", "retinue:requests"]
        for app in apps:
            for days in 0, 2, 31:
                names = {"app_name": app, "user_id": "u", "id": str(days), "uid": f"{app}{days}"}
                header = Header(**names, last_update_time=time.time() - days * 86_400)
                await store.create(header, [b"{}"], {})
        async with working(cluster, agents.echo), asyncio.timeout(120):
            assert (await client.run("Hello")).status == "ok"
            kept = None
            while kept != [["0"], ["0", "2"]]:
                kept = [[header.id for header in await store.headers(app)] for app in apps]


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
        assert (await client._cluster.connection.client()).api_key == KEY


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
        assert await client.session_service.store.headers("retinue:requests") == []
    assert KEY not in str(raised.value) and raised.value.__cause__ is None


@pytest.mark.slow
@pytest.mark.parametrize("command", [["worker"], ["serve", "--port", "0"]], ids=lambda c: c[0])
@pytest.mark.parametrize("wrong", ["address", "password"])
def test_a_command_with_a_wrong_setting_gives_one_line(cluster, command, wrong):
    db = cluster.db.replace(PASSWORD, KEY) if wrong == "password" else cluster.db
    address = f"127.0.0.1:{free_port()}" if wrong == "address" else cluster.address
    command = [sys.executable, "-m", "retinue", *command, f"{AGENTS}:echo", "--db", db]
    done = subprocess.run(
        [*command, "--temporal", address], capture_output=True, text=True, env=environment()
    )

    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("Error: ")
    assert (f"{address} cannot be used (Connection refused)" if db == cluster.db else wrong) in line
    assert KEY not in line and PASSWORD not in line
