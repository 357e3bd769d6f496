"""All that Temporal knows of a session: the ids of its tickets, in order.

Temporal replays this against histories that earlier releases wrote, so the commands that it gives,
their order and these names cannot change.
"""

from __future__ import annotations

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

WORKFLOW = "retinue.session"
ACTIVITY = "retinue.run"
SIGNAL = "add"

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
PER_HISTORY = 25  # Tickets served before the history starts afresh.

# The worker bounds the attempts, since only it can tell an outage from a run that kills it.
RETRY = RetryPolicy(backoff_coefficient=1.5, maximum_interval=timedelta(seconds=5))


@workflow.defn(name=WORKFLOW, sandboxed=False)
class SessionWorkflow:
    """Ends when no ticket waits, so a paused or idle session costs Temporal nothing."""

    @workflow.init
    def __init__(self, waiting: list[list[str]]) -> None:
        self._waiting = waiting  # [ticket id, task queue]

    @workflow.signal(name=SIGNAL)
    def add(self, ticket_id: str, task_queue: str) -> None:
        self._waiting.append([ticket_id, task_queue])

    @workflow.run
    async def run(self, waiting: list[list[str]]) -> None:
        for _ in range(PER_HISTORY):
            if not self._waiting:
                return
            await _serve(*self._waiting.pop(0))
        if self._waiting:
            workflow.continue_as_new(self._waiting)


async def _serve(ticket_id: str, task_queue: str) -> None:
    try:
        await workflow.execute_activity(
            ACTIVITY,
            ticket_id,
            task_queue=task_queue,
            start_to_close_timeout=timedelta(days=365),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RETRY,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
    except ActivityError as error:  # An operator ended the activity. The next tickets go on.
        if isinstance(error.cause, CancelledError):
            raise
