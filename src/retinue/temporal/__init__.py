"""Runs on many machines. Temporal gives them to workers, and the journal stays the only truth."""

from retinue.kernel import UsageError

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise UsageError(
        "Workers need Temporal's SDK. In Retinue's checkout, run: pip install '.[temporal]'"
    ) from error

from retinue.temporal.connection import DispatchError
from retinue.temporal.runner import TemporalRunner
from retinue.temporal.worker import Worker

__all__ = ["DispatchError", "TemporalRunner", "Worker"]
