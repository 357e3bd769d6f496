"""`retinue demo`: a refund that pauses for approval, outlives its process, and is paid once."""

import os
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from retinue.cli import options
from retinue.cli.commands.driver import TurnDriver
from retinue.cli.commands.launch import Launch
from retinue.cli.commands.run import read_message
from retinue.cli.errors import FAILED, Interrupted, reporting
from retinue.cli.loading import files
from retinue.cli.render import output, pauses
from retinue.cli.render.text import count
from retinue.cli.render.views import View
from retinue.kernel import Allow, Decision, Pending, RetinueError
from retinue.runner import RunResult, RunStream

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

COMPLAINT = "I was charged twice for order 1042. Can I get my money back?"
Turn = str | dict[str, Decision]  # A message to send, or the decisions to resume with.


def demo(
    message: Annotated[
        str, Argument(metavar="MESSAGE", help="The shop has orders 1042 to 1047.")
    ] = COMPLAINT,
    model: options.Model = None,
    debug: options.Debug = False,
) -> None:
    """Watch a refund pause for approval, survive a killed process, and be paid once."""
    from retinue.demo import ledger

    message = read_message(message, None)
    files.load_env()
    model = model or os.environ.get("RETINUE_MODEL") or "local"
    with TemporaryDirectory(prefix="retinue-demo-") as folder:
        os.environ["DESK_LEDGER"] = os.path.join(folder, "ledger.db")
        launch = Launch(agent="retinue.demo", model=model, db=os.path.join(folder, "journal.db"))
        output.write(f"Customer: {message}\n")
        if pending := _run(launch, message, debug):
            _run(launch, {item.id: _decide(item) for item in pending}, debug)
        else:
            _stage("No pause", "The desk asked for no refund. To see one, give no message.")
        payments = ledger.payments()
    _stage("Ledger", f"It holds {count(len(payments), 'payment')}.")
    for order, dollars in payments.items():
        output.write(f"  order {order}: ${dollars} refunded")


def _stage(name: str, text: str) -> None:
    output.write(f"[{name}] {text}")


def _run(launch: Launch, turn: Turn, debug: bool) -> list[Pending]:
    """Take `turn` in a new process. If the run pauses, kill that process and return the items."""
    from multiprocessing import get_context

    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_child, args=(launch, turn, debug, theirs))
    process.start()
    theirs.close()
    pending: list[Pending] = []
    try:
        with suppress(EOFError):  # The run ended, and so did its process.
            pending = ours.recv()
        if not pending:
            process.join()
    finally:
        process.kill()
        process.join()
        ours.close()
    if pending:
        _stage("Pause", "A refund needs a person's approval. Nothing has been paid.")
        _stage("Kill", f"Process {process.pid} is killed. The run survives in its SQLite journal.")
    elif (code := process.exitcode or 0) < 0:
        output.tell(f"Error: Signal {-code} ended the desk's process. Is there enough memory?")
        raise Exit(FAILED)
    elif code:
        raise Exit(code)  # The process has reported its error.
    return pending


def _decide(item: Pending) -> Decision:
    if not (sys.stdin.isatty() and output.stdout.isatty()):
        _stage("Approval", "There is no terminal to ask at, so the demo approves this itself:")
        output.write(pauses.describe(item))
        return Allow()
    _stage("Approval", "The decision is yours. No process runs the desk while you think.")
    try:
        return pauses.decide(item)
    except EOFError:
        raise Interrupted from None


def _child(launch: Launch, turn: Turn, debug: bool, parent: "Connection") -> None:
    output.prepare()
    try:
        with reporting(debug=debug), DemoDriver(launch, parent, isinstance(turn, str)) as driver:
            if isinstance(turn, str):
                _stage("Start", f"Process {os.getpid()} runs the support desk on {launch.model}.")
                driver.send(turn)
            else:
                _stage("Resume", f"A new process, {os.getpid()}, goes on and repeats no work.")
                driver.resume(turn)
    except Exit as end:
        sys.exit(end.exit_code)


class DemoDriver(TurnDriver):
    """Explains the run, and at a pause keeps its process alive for the parent to kill."""

    def __init__(self, launch: Launch, parent: "Connection", is_first: bool) -> None:
        super().__init__(launch, "demo", as_json=False)
        self._is_first = is_first
        self._parent = parent

    async def _watch(self, stream: RunStream, view: View) -> RunResult:
        result = await super()._watch(stream, view)
        if self._is_first:
            desk = result.pending[0].path[1] if result.pending else result.agent
            outcome = "kept the customer" if desk == "triage" else f"sent the customer to {desk}"
            _stage("Routing", f"Triage's model read the message and {outcome}.")
        if result.status == "ok":
            _stage("Reply", "Code writes it from the shop's records and the ledger:")
        return result

    def _ask(self, result: RunResult) -> dict[str, Decision]:
        self._parent.send(result.pending)
        self._parent.poll(None)  # Returns only if the parent has died.
        raise Exit(FAILED)

    def _advice(self, error: RetinueError) -> None:
        """The journal goes with the demo's folder, so there is nothing to resume."""
