"""What `check` reports."""

from __future__ import annotations

from typing import Literal

from retinue.kernel import Value


class Finding(Value, frozen=True):
    """One likely mistake. `path` names the agents from the root to the one at fault."""

    severity: Literal["error", "warning"]
    rule: str
    path: tuple[str, ...]
    message: str
    fix: str

    def __str__(self) -> str:
        place = " > ".join(self.path)
        return f"{self.severity}: {place}: {self.message} [{self.rule}]\n  fix: {self.fix}"
