"""All that Temporal knows of a session: its uid, and when to advance it next.

Temporal replays this against histories that earlier releases wrote. One that no longer fits fails
its workflow, which loses nothing, since the workers wake whatever is overdue.
"""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW = "retinue.inbox"
ACTIVITY = "retinue.advance"
SIGNAL = "wake"
PER_HISTORY = 25  # Activities before the history starts afresh.


@workflow.defn(
    name=WORKFLOW, sandboxed=False, failure_exception_types=[workflow.NondeterminismError]
)
class SessionWorkflow:
    """Ends when the session has no deadline, so a paused or idle one costs Temporal nothing."""

    is_woken = False

    @workflow.signal(name=SIGNAL)
    def wake(self) -> None:
        self.is_woken = True

    @workflow.run
    async def run(self, uid: str) -> None:
        for _ in range(PER_HISTORY):
            self.is_woken = False
            delay = await workflow.execute_activity(
                ACTIVITY,
                uid,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=timedelta(seconds=6),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=5)),
            )
            if delay is None and not self.is_woken:
                return
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self.is_woken, timeout=delay)
        workflow.continue_as_new(uid)
