"""Commands that go on after their call has been answered."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Collection

from retinue.kernel import ToolError
from retinue.tools.workspace import shell
from retinue.tools.workspace.deadline import Deadline
from retinue.tools.workspace.sandbox import Sandbox
from retinue.tools.workspace.text import noted

MAX_RUNNING = 8  # For each session.
MAX_ENDED = 256  # Of which the output is kept, for all of a workspace's sessions.

Owner = tuple[str, str]  # The ids of a user and a session.


class BackgroundCommand:
    """Has a thread of its own from start to end, since bubblewrap dies with the one that ran it."""

    def __init__(self, sandbox: Sandbox, script: str, seconds: float, cap: int) -> None:
        self._output = shell.Output(cap)
        self._deadline = Deadline(seconds)
        self._end = ""
        self._is_killed = False
        self._thread = threading.Thread(target=self._run, args=(sandbox, script), daemon=True)
        atexit.register(self.kill)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return not self._end

    def logs(self) -> str:
        end = self._end  # Read first, so that an end never comes with only part of the output.
        return noted(self._output.text(), end or "It is still running.")

    def kill(self) -> None:
        """Return once its process group has been killed."""
        self._is_killed = True
        self._deadline.expire()
        self._thread.join()

    def _run(self, sandbox: Sandbox, script: str) -> None:
        try:
            status = shell.execute(sandbox, script, self._deadline, self._output)
            killed = status is None and self._is_killed
            self._end = (
                "It was killed." if killed else shell.ending(status, self._deadline, self._output)
            )
        except Exception as error:
            self._end = f"It could not be run: {error}"
        finally:
            atexit.unregister(self.kill)


class BackgroundCommands:
    """Those of one workspace in this process. A session sees only its own."""

    def __init__(self) -> None:
        self._commands: dict[tuple[Owner, str], BackgroundCommand] = {}
        self._lock = threading.Lock()

    def start(
        self, owner: Owner, id: str, sandbox: Sandbox, script: str, seconds: float, cap: int
    ) -> None:
        shell.check(script)
        with self._lock:
            if self._commands.get((owner, id)) and self._commands[owner, id].is_running:
                return  # The call was in doubt, and is being tried again.
            ended = [key for key, command in self._commands.items() if not command.is_running]
            running = [key[1] for key in self._commands if key[0] == owner and key not in ended]
            if len(running) >= MAX_RUNNING:
                raise ToolError(
                    f"{MAX_RUNNING} commands are running in the background, which is the most "
                    f"there may be. End one with bash_kill: {', '.join(running)}."
                )
            for key in ended[:-MAX_ENDED]:
                del self._commands[key]
            self._commands[owner, id] = BackgroundCommand(sandbox, script, seconds, cap)

    def find(self, owner: Owner, id: str) -> BackgroundCommand:
        if command := self._commands.get((owner, id)):
            return command
        known = ", ".join(key[1] for key in self._commands.copy() if key[0] == owner)
        raise ToolError(
            f"There is no background command {id!r:.80}. One ends with the process that started "
            f"it. {f'You have: {known}.' if known else 'Start it again if you need it.'}"
        )

    def kill(self, session_ids: Collection[str] | None) -> None:
        for ((_, session_id), _), command in self._commands.copy().items():
            if session_ids is None or session_id in session_ids:
                command.kill()
