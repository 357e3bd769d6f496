"""Runs on many machines. Temporal gives them to workers, and the journal stays the only truth."""

from retinue._util.extras import needs_extra

with needs_extra("temporal", "Running on workers"):
    import temporalio  # noqa: F401

from retinue.temporal.connection import DispatchError
from retinue.temporal.runner import TemporalRunner
from retinue.temporal.worker import Worker

__all__ = ["DispatchError", "TemporalRunner", "Worker"]
