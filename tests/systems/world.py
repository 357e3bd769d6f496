"""What lies outside a run: a log that outlives its process, the passing of time, and bad luck."""

import asyncio
import json
import re
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from random import Random
from typing import Any

import msgspec

TOKEN = re.compile(r"#[0-9a-f]{12}")


def token(*values: Any) -> str:
    """A word that stands for `values`, and can be found again in any text."""
    return "#" + blake2b(msgspec.json.encode(values), digest_size=6).hexdigest()


class World:
    """The `deps` of a run. `timing` seeds its delays.

    Without `pauses`, people decide on the spot, so a run that is left alone never replays.
    """

    def __init__(
        self, log: Path, *, timing: int = 0, pauses: bool = False, remote: str | None = None
    ) -> None:
        self.log = log
        self.remote = remote
        self.random = Random(timing)
        self.pauses = pauses
        self.waits = False  # Whether some of the pauses are for a time or a signal.
        self.moments: dict[str, int] = {}
        self._alarm: tuple[str, int, Callable[[], Any]] | None = None
        log.touch()

    async def before_payment(self) -> None:
        """A driver may replace this."""

    def note(self, kind: str, value: Any) -> None:
        with self.log.open("ab", buffering=0) as file:
            file.write(f"{kind} {json.dumps(value)}\n".encode())

    def notes(self, kind: str) -> list[Any]:
        lines = (line.partition(" ") for line in self.log.read_text().splitlines())
        return [json.loads(value) for name, _, value in lines if name == kind]

    def set_alarm(self, kind: str, after: int, action: Callable[[], Any]) -> None:
        """Call `action` once, when `after` more moments of this kind have passed."""
        self._alarm = kind, self.moments.get(kind, 0) + after + 1, action

    def moment(self, kind: str) -> None:
        self.moments[kind] = self.moments.get(kind, 0) + 1
        if self._alarm and self._alarm[:2] == (kind, self.moments[kind]):
            self._alarm[2]()

    async def delay(self) -> None:
        """Wait for some turns of the loop: as good as a clock for shuffling tasks, and faster."""
        self.moment("tick")
        for _ in range(self.random.choice([0, 0, 1, 2, 5, 30])):
            await asyncio.sleep(0)
        self.moment("tick")
