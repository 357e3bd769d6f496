"""Every call to Temporal, with its failures put in words that show no key."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from temporalio.api.enums.v1 import PendingActivityState, TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.envconfig import ClientConfig
from temporalio.service import RetryConfig, RPCError, RPCStatusCode

from retinue._util.masking import redact
from retinue.kernel import StoreError, UsageError
from retinue.temporal.workflow import SIGNAL, WORKFLOW

ADDRESS = re.compile(r"([\w.-]{1,253}|\[[0-9A-Fa-f:]+\]):(\d{1,5})", re.ASCII)
RPC_TIMEOUT = timedelta(seconds=30)  # For a server that restarts.
CONNECT_SECONDS = 15
POLL_SECONDS = 75  # A live worker asks for work at least once a minute.
SETTINGS = "TEMPORAL_NAMESPACE, TEMPORAL_API_KEY and TEMPORAL_TLS*"
OPEN = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW


class DispatchError(StoreError):
    """Temporal could not be used, or no worker could carry the run out."""


@dataclass(frozen=True)
class WorkflowState:
    """A session's workflow, the task queue that must move next, and whether a worker is at it."""

    workflow_id: str
    run_id: str
    task_queue: str
    served: bool


class TemporalConnection:
    """A client for one task queue, which connects at first use and then serves any loop."""

    def __init__(self, temporal: str | Client, task_queue: str) -> None:
        if not (isinstance(task_queue, str) and re.fullmatch(r"[\w.:-]{1,200}", task_queue)):
            raise UsageError(
                f"{task_queue!r:.80} cannot be a task queue. Give up to 200 letters, digits and "
                "the marks _ . : -"
            )
        self.task_queue = task_queue
        self._client = temporal if isinstance(temporal, Client) else None
        self.address = _address(temporal)
        self._secrets: list[str] = []
        self._connecting: asyncio.Task[Client] | None = None

    async def client(self) -> Client:
        if self._client is None:
            task = self._connecting
            if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
                task = self._connecting = asyncio.create_task(self._connect())
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._client = await asyncio.shield(task)
        return self._client

    async def send(self, session_uid: str, ticket_id: str, task_queue: str = "") -> None:
        """Put a ticket last in its session's workflow. This needs no worker."""
        client, task_queue = await self.client(), task_queue or self.task_queue
        with self.translate_errors():
            await client.start_workflow(
                WORKFLOW,
                [],
                id=_workflow_id(session_uid),
                task_queue=task_queue,
                start_signal=SIGNAL,
                start_signal_args=[ticket_id, task_queue],
                rpc_timeout=RPC_TIMEOUT,
            )

    async def workflow(self, session_uid: str) -> WorkflowState | None:
        """None if Temporal has nothing left to do for the session."""
        handle = (await self.client()).get_workflow_handle(_workflow_id(session_uid))
        with self.translate_errors():
            try:
                found = await handle.describe(rpc_timeout=RPC_TIMEOUT)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                return None
        if found.status not in OPEN:
            return None
        task_queue, served = found.task_queue, False
        for pending in found.raw_description.pending_activities:
            task_queue = pending.activity_options.task_queue.name or task_queue
            served = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
        return WorkflowState(found.id, found.run_id, task_queue, served)

    async def sent(self, workflow: WorkflowState) -> dict[str, str]:
        """The task queue of each ticket that the workflow has had, in their order."""
        client = await self.client()
        handle = client.get_workflow_handle(workflow.workflow_id, run_id=workflow.run_id)
        decode, pairs = client.data_converter.decode, []
        with self.translate_errors():
            async for event in handle.fetch_history_events(rpc_timeout=RPC_TIMEOUT):
                if given := event.workflow_execution_started_event_attributes.input.payloads:
                    pairs += (await decode(given))[0]
                signal = event.workflow_execution_signaled_event_attributes
                if signal.signal_name == SIGNAL:
                    pairs.append(await decode(signal.input.payloads))
        return dict(pairs)

    async def end(self, workflow: WorkflowState) -> None:
        """Of several that try this at once, all but one raise."""
        handle = (await self.client()).get_workflow_handle(
            workflow.workflow_id, run_id=workflow.run_id
        )
        with self.translate_errors():
            await handle.terminate(reason="Its request was withdrawn.", rpc_timeout=RPC_TIMEOUT)

    async def has_worker(self, task_queue: str = "") -> bool:
        client = await self.client()
        # A worker with no free slot asks for no runs, but still for workflow tasks.
        request = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=task_queue or self.task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with self.translate_errors():
            found = await client.workflow_service.describe_task_queue(
                request, retry=True, timeout=RPC_TIMEOUT
            )
        return any(time.time() - p.last_access_time.seconds < POLL_SECONDS for p in found.pollers)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, RPCError, TimeoutError) as error:
            raise DispatchError(
                f"Temporal at {self.address} cannot be used ({self._reason(error)}). Check that it "
                f"runs at that address, and the variables {SETTINGS}."
            ) from None

    async def _connect(self) -> Client:
        try:
            config = ClientConfig.load_client_connect_config()
        except OSError as error:
            raise UsageError(
                f"A TLS file for Temporal cannot be read: {error.strerror}. "
                "Check the TEMPORAL_TLS_*_PATH variables."
            ) from None
        except Exception:  # The SDK's message may quote a line of the file, with the key.
            raise UsageError(
                f"The settings for Temporal cannot be read. Check {SETTINGS}, and temporal.toml "
                "if you have one: a certificate takes a path or data, not both."
            ) from None
        config["target_host"] = self.address
        self._secrets = [config.get("api_key", ""), *config.get("rpc_metadata", {}).values()]
        if not all(secret.isascii() and secret.isprintable() for secret in self._secrets):
            raise UsageError(
                "TEMPORAL_API_KEY or a gRPC header has a character that cannot be sent. "
                "Look for a line break at its end."
            )
        retry = RetryConfig(max_elapsed_time_millis=RPC_TIMEOUT.seconds * 1000, max_retries=30)
        with self.translate_errors():
            async with asyncio.timeout(CONNECT_SECONDS):
                try:
                    return await Client.connect(**config, retry_config=retry)
                except ValueError as error:  # Such as half of a client certificate.
                    raise RuntimeError(error) from None

    def _reason(self, error: Exception) -> str:
        # The SDK nests its causes, and the innermost text says the most.
        quoted = re.findall(r'(?:message|error): "([^"]+)"', str(error))
        text = quoted[-1] if quoted else str(error) or "it did not answer"
        return redact(text, self._secrets).rstrip(".")


def _workflow_id(session_uid: str) -> str:
    return f"retinue-{session_uid}"


def _address(temporal: object) -> str:
    if isinstance(temporal, Client):
        return temporal.service_client.config.target_host
    match = ADDRESS.fullmatch(temporal) if isinstance(temporal, str) else None
    if match is None or not 0 < int(match[2]) < 65536:
        # What was given is not shown, since it may be a URL with a password.
        raise UsageError(
            "Give Temporal's address as HOST:PORT, such as localhost:7233, with no scheme or "
            f"login. The rest comes from the variables {SETTINGS}."
        )
    return match[0]
