"""docs/cli.md and docs/limits.md say what the source does."""

import inspect
import re

import pytest

from retinue import FunctionTool, Limits, McpServer, RemoteA2aAgent, SessionService, Workspace
from retinue.cli import errors
from retinue.models import LocalModel
from retinue.models.vendors import VENDORS
from retinue.pool import AgentPool, Subagents
from tests.support.manual import ROOT, cli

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
    listed = set()
    for names, meaning in rows("cli.md", "Command"):
        for name in [re.match(r"[a-z ]+", each)[0].strip() for each in quoted(names)]:
            listed |= {name} if name in COMMANDS else {f"{name} {sub}" for sub in quoted(meaning)}
    assert listed == COMMANDS


def test_every_flag_has_help():
    options = [(name, p) for name, command in cli().items() for p in command.params]
    bare = [(name, p.name) for name, p in options if p.param_type_name == "option" and not p.help]
    assert bare == []


def test_every_exit_code_is_listed():
    real = [value for value in vars(errors).values() if type(value) is int]
    assert [int(row[0]) for row in rows("cli.md", "Exit code")] == sorted([0, *real])


def test_every_variable_is_listed():
    source = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    read = set(re.findall(r'(?:environ(?:\.\w+\(|\[)|getenv\(|_VARIABLE = )"(\w+)"', source))
    listed = {name for row in rows("cli.md", "Variable") for name in quoted(row[0])}
    unlisted = {name for name in read - listed if not name.startswith("OPENAI_")}
    assert unlisted == {"WATCHFILES_CHANGES"}  # From the reloader to its own child.
    assert {name for name in listed if name.startswith("RETINUE_")} <= read

    keys = {quoted(row[0])[0].partition(":")[0]: row[1] for row in rows("models.md", "String")}
    assert {name: tuple(quoted(keys[name])) for name in VENDORS} == {
        name: tuple(vendor.key_variables) for name, vendor in VENDORS.items()
    }


# The start of a row's "What", and the public setting whose default it gives.
SETTINGS = {
    "Requests to models": (Limits, "model_calls"),
    "Transfers and": (Limits, "transfers"),
    "Nesting of agents": (Limits, "depth"),
    "Agents run": (Limits, "calls"),
    "A tool's result": (FunctionTool, "max_result"),
    "Loaded agents": (AgentPool, "max_agents"),
    "Generations": (Subagents, "depth"),
    "Work under way": (AgentPool.close, "timeout"),
    "A local reply": (LocalModel, "max_tokens"),
    "A prompt and": (LocalModel, "context"),
    "A result, or": (Workspace, "max_output"),
    "A read,": (Workspace, "search_timeout"),
    "A command,": (Workspace, "command_timeout"),
    "A call,": (McpServer, "timeout"),
    "Starting a server": (McpServer, "connect_timeout"),
    "Each answer": (RemoteA2aAgent, "timeout"),
    "Connecting, the card": (RemoteA2aAgent, "connect_timeout"),
    "Waiting for a held": (SessionService, "wait"),
}


@pytest.mark.parametrize("what", SETTINGS)
def test_the_table_of_limits_gives_the_default_of_each_setting(what):
    owner, name = SETTINGS[what]
    (cell,) = [row[2] for row in rows("limits.md", "Where") if row[1].startswith(what)]
    stated = float(re.search(r"\d[\d,.]*", cell)[0].replace(",", ""))
    default = getattr(Limits(), name) if owner is Limits else parameters(owner)[name].default
    assert stated == default


def parameters(owner):
    return inspect.signature(owner).parameters
