"""docs/cli.md and docs/limits.md say what the source does."""

import inspect
import re
from datetime import timedelta
from importlib import import_module

import pytest

from retinue.cli import errors, multiagent
from retinue.models.vendors import VENDORS
from tests.manual import ROOT, cli, flags

SOURCE = ROOT / "src" / "retinue"
COMMANDS = {name for name, command in cli().items() if not hasattr(command, "commands")}


def rows(page, heading):
    """The cells of each row, in every table whose first column has that heading."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    for table in re.findall(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text):
        for row in table.splitlines():
            yield [cell.strip() for cell in row.split("|")[1:-1]]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_every_command_is_listed():
    listed = [re.match(r"`([a-z ]+)", row[0])[1].strip() for row in rows("cli.md", "command")]
    assert sorted(listed) == sorted(COMMANDS)


def meant(cell):
    if cell == "tests":
        return {"multiagent run", "chaos", "explore"}
    if cell == "`retinue`":
        return {""}
    named = set(quoted(cell))
    if "sessions" in named:
        named = named - {"sessions"} | {name for name in COMMANDS if name.startswith("sessions ")}
    return COMMANDS - named if cell.startswith("all") else named


def test_every_flag_is_listed_once_for_each_command_that_has_it():
    listed = [
        (command, flag.split()[0])
        for row in rows("cli.md", "flag")
        for flag in quoted(row[0])
        for command in meant(row[1])
    ]
    real = [(name, flag) for name, command in cli().items() for flag in flags(command)]
    assert sorted(listed) == sorted(real)


def test_every_exit_code_is_listed():
    real = [value for value in vars(errors).values() if type(value) is int]
    assert [int(row[0]) for row in rows("cli.md", "code")] == sorted([0, *real, multiagent.BROKEN])


def test_every_variable_is_listed():
    source = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    read = set(re.findall(r'(?:environ(?:\.\w+\(|\[)|getenv\(|_VARIABLE = )"(\w+)"', source))
    listed = {name for row in rows("cli.md", "variable") for name in quoted(row[0])}
    assert read - listed == {"WATCHFILES_CHANGES"}  # From the reloader to its own child.
    assert {name for name in listed if name.startswith("RETINUE_")} <= read

    keys = {quoted(row[0])[0].partition(":")[0]: row[1] for row in rows("models.md", "String")}
    assert {name: tuple(quoted(keys[name])) for name in VENDORS} == {
        name: tuple(vendor.key_variables) for name, vendor in VENDORS.items()
    }


# The start of a row's "What", and where each of its numbers is set. `a(b)` is a's default for b.
HELD = {
    "Requests to models": "kernel.limits:Limits.model_calls",
    "Transfers and": "kernel.limits:Limits.transfers",
    "Nesting of agents": "kernel.limits:Limits.depth",
    "Agents run": "kernel.limits:Limits.calls",
    "Nesting of a value": "kernel.data:MAX_NESTING",
    "The name of an agent": "kernel.agent:MAX_NAME pool.room:MAX_NAME",
    "Malformed": "agents.llm.loop:FORGIVEN",
    "A tool's result": "kernel.tool:BaseTool.max_result",
    "Faults named": "tools.schema:MAX_PROBLEMS",
    "A sync tool": "kernel.threads:GRACE",
    "An image": "kernel.media:MAX_BYTES",
    "Loaded agents": "pool:AgentPool(max_agents)",
    "Generations": "pool:Subagents(depth)",
    "Work under way": "pool:AgentPool.close(timeout)",
    "Attempts after": "models.hosted:HostedModel.__init__(retries)",
    "Connecting to a model": "models.hosted:HostedModel.__init__(connect_timeout)",
    "An attempt's": "models.hosted:HostedModel.__init__(first_byte_timeout)",
    "Silence": "models:ChatCompletionsModel._STALL_TIMEOUT models:GeminiModel._STALL_TIMEOUT",
    "A wait that": "models.http:MAX_WAIT",
    "One event": "models.sse:MAX_EVENT_BYTES models.http:MAX_STREAM_BYTES",
    "A provider's error": "models.http:MAX_ERROR_BYTES models.redact:MAX_QUOTE",
    "A reply from": "models.anthropic:MAX_TOKENS",
    "Pauses of": "models.anthropic:MAX_PAUSES",
    "A local reply": "models:LocalModel(max_tokens)",
    "A prompt and": "models:LocalModel(context)",
    "A download": "models.local.hub:STALL_SECONDS models.local.hub:ATTEMPTS",
    "A result, or": "tools:Workspace(max_output)",
    "A read,": "tools:Workspace(search_timeout)",
    "A command,": "tools:Workspace(command_timeout)",
    "All that a command": "tools.workspace.shell:FLOOD",
    "A file to edit": "tools.workspace.writing:MAX_EDIT",
    "A pattern": "tools.workspace.matcher:SECONDS tools.workspace.matcher:MEMORY",
    "A line in a grep": "tools.workspace.grep:MAX_LINE tools.workspace.grep:EXCERPT",
    "Combinations": "tools.workspace.finding:MAX_ALTERNATIVES",
    "A call,": "tools:McpServer(timeout)",
    "Starting a server": "tools:McpServer(connect_timeout)",
    "Pages in": "tools.mcp.connection:MAX_PAGES",
    "An event on HTTP": "tools.mcp.transports:MAX_EVENT",
    "Connections kept": "tools.mcp.host:MAX_USERS tools.mcp.connection:IDLE",
    "Each answer": "agents:RemoteA2aAgent(timeout)",
    "Connecting, the card": "agents:RemoteA2aAgent(connect_timeout)",
    "Failed polls": "agents.remote.peer:FAILED_POLLS",
    "A response": "agents.remote.wire:MAX_RESPONSE_BYTES",
    "The id of": "sessions.service:MAX_ID",
    "Waiting for a held": "sessions:SessionService(wait)",
    "A holder's": "sessions.sqlite.leases:EXPIRE",
    "Passing events that": "sessions.feed:MAX_BEHIND",
    "Waiting for the file": "sessions.sqlite.worker:PATIENCE",
    "Connections:": "sessions.postgres.url:POOL_SIZE",
    "A statement": "sessions.postgres.pool:ANSWER",
    "The database's": "sessions.postgres.pool:PATIENCE",
    "A commit": "sessions.postgres.tables:MAX_COMMIT",
    "Passing events sent": "sessions.postgres.relay:MAX_NEWS",
    "Live runs": "server:create_app(max_runs)",
    "A request's body": "server.guard:MAX_BODY",
    "The body's": "server.guard:BODY_SECONDS",
    "A message over": "server.hub:MAX_MESSAGE",
    "The message of": "server.errors:MAX_MESSAGE",
    "A stream's": "server.sse:STALL_SECONDS",
    "Runs under way": "server.app:DRAIN_SECONDS",
    "Resumes at": "server.recovery:MAX_TRIES",
    "A message's wait": "server.a2a.handler:TURN_SECONDS",
    "Answers whose": "server.a2a.endpoint:REMEMBERED_ANSWERS",
    "Sessions listed": "server.studio.api:MAX_LISTED",
    "Runs on one": "temporal:Worker(slots) temporal.worker:MAX_SLOTS",
    "A worker's runs": "temporal:Worker(drain) temporal.worker:MAX_DRAIN",
    "A worker's silence": "temporal.workflow:HEARTBEAT_TIMEOUT",
    "Attempts at": "temporal.attempt:MAX_LOST",
    "Requests that wait": "temporal.tickets:MAX_WAITING",
    "Connecting to Temporal": "temporal.connection:CONNECT_SECONDS temporal.connection:PATIENCE",
    "A message from": "cli.files:MAX_MESSAGE",
    "`.env`": "cli.files:MAX_ENV",
    "An import": "cli.files:MAX_IMPORT testing.files:MAX_BYTES",
    "One text": "cli.live:MAX_PROSE",
    "A value in": "cli.diff:WIDTH",
    "A system test": "testing.system:TIMEOUT",
    "Faults other": "testing.chaos:MAX_FAULTS",
    "Orders tried": "testing.explore:MAX_ORDERS",
    "A branch's": "testing.explore:PATIENCE",
    "Objects that": "analysis.code:MAX_OBJECTS",
}
# These bound the gaps between retries or looks, and refuse nothing.
PACING = {"models.http:MAX_BACKOFF", "temporal.job:MAX_CHECK", "temporal.job:MAX_PAUSE"}
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "MB": 10**6}


def value(place):
    module, names, parameter = re.fullmatch(r"(.*):([\w.]+)\(?(\w*)\)?", place).groups()
    found = import_module(f"retinue.{module}")
    for name in names.split("."):
        found = getattr(found, name)
    if parameter:
        return inspect.signature(found).parameters[parameter].default
    return found.total_seconds() if isinstance(found, timedelta) else found


@pytest.mark.filterwarnings("ignore:Legacy A2A tracing")  # Said by a2a-sdk as it is imported.
def test_each_limit_has_the_number_that_the_source_has():
    table, wrong = list(rows("limits.md", "Where")), []
    for what, places in HELD.items():
        (cell,) = [row[2] for row in table if row[1].startswith(what)]
        found = re.findall(r"(\d[\d,.]*) ?(KiB|MiB|MB|)", cell)
        stated = [float(number.replace(",", "")) * UNITS[unit] for number, unit in found]
        real = list(dict.fromkeys(map(value, places.split())))
        if stated[: len(real)] != real:
            wrong.append((what, cell, real))
    assert wrong == []


def test_no_cap_is_missing_from_the_table():
    caps = {
        f"{'.'.join(path.relative_to(SOURCE).with_suffix('').parts)}:{name}"
        for path in SOURCE.rglob("*.py")
        for name in re.findall(r"(?m)^(MAX_\w+) =", path.read_text("utf-8"))
    }
    if missing := caps - PACING - set(" ".join(HELD.values()).split()):
        pytest.fail(f"Give each a row in docs/limits.md, and a line in HELD: {sorted(missing)}")
