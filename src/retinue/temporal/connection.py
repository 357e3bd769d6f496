"""Every call to Temporal, with its failures put in words that show no key."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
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


class DispatchError(StoreError):
    """Temporal could not be used, or no worker could carry the run out."""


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

    async def try_to_wake(self, uid: str, seconds: float) -> None:
        """Have a worker advance the session with that uid. A wake that fails loses nothing."""
        with suppress(DispatchError, RuntimeError, RPCError, TimeoutError):
            async with asyncio.timeout(seconds):
                await (await self.client()).start_workflow(
                    WORKFLOW,
                    uid,
                    id=f"{self.task_queue}-{uid}",
                    task_queue=self.task_queue,
                    task_timeout=timedelta(seconds=5),
                    start_signal=SIGNAL,
                    rpc_timeout=timedelta(seconds=seconds),
                )

    async def has_workflow(self, uid: str) -> bool:
        handle = (await self.client()).get_workflow_handle(f"{self.task_queue}-{uid}")
        with self.translate_errors():
            try:
                return (await handle.describe(rpc_timeout=RPC_TIMEOUT)).close_time is None
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                return False

    async def has_worker(self) -> bool:
        client = await self.client()
        # A worker with no free slot asks for no runs, but still for workflow tasks.
        request = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=self.task_queue),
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
