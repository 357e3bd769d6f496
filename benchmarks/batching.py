"""What reading streams in batches saves, and the delay that it adds: python benchmarks/batching.py

A server in another process writes the time into each delta, so a delay runs from that write to the
caller's `async for`. Each row is measured with batching off and on. It needs the `openssl` command,
and a machine with nothing else to do.
"""

import asyncio
import gc
import multiprocessing
import os
import socket
import ssl
import subprocess
import tempfile
import time

from retinue import ChatCompletionsModel, LlmAgent, Runner
from retinue.models import batching

DELTAS, PACE, REPLIES = 100, 0.005, 4
STREAMS = (1, 10, 50)
END = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


def serve(listeners, pem):
    from aiohttp import web

    async def complete(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices":[{"delta":{"role":"assistant"}}]}\n\n')
        for _ in range(DELTAS):
            await asyncio.sleep(PACE)
            event = b'data: {"choices":[{"delta":{"content":"%f"}}]}\n\n' % time.monotonic()
            await response.write(event)
        await response.write_eof(END)
        return response

    async def listen():
        runner = web.ServerRunner(web.Server(complete, access_log=None))
        await runner.setup()
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(pem)
        await web.SockSite(runner, listeners["http"]).start()
        await web.SockSite(runner, listeners["https"], ssl_context=tls).start()
        await asyncio.Event().wait()

    asyncio.run(listen())


async def measure(runner, streams):
    """The delays of first deltas and of later ones, in seconds, and the CPU for each delta."""
    first, later = [], []

    async def converse(number):
        await asyncio.sleep(number * DELTAS * PACE / streams)
        for _ in range(REPLIES):
            delays = first
            async with runner.stream("Hello") as run:
                async for event in run:
                    if event.kind == "text_delta":
                        delays.append(time.monotonic() - float(event.text))
                        delays = later

    gc.collect()  # A full collection, of what earlier rows left, would stall this one.
    began = time.process_time()
    await asyncio.gather(*map(converse, range(streams)))
    return first, later, (time.process_time() - began) / (len(first) + len(later))


def percentiles(delays, *shares):
    ordered = sorted(delays)
    return [f"{ordered[int(share * (len(ordered) - 1))] * 1000:.1f}" for share in shares]


async def compare(listeners):
    print("| Transport | Streams | Batching | CPU, µs a delta | First, ms: median | p95", end=" ")
    print("| Later, ms: median | p95 | p99 | most |\n|" + " --- |" * 10)
    busy = batching.BUSY
    for scheme, listener in listeners.items():
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/v1"
        model = ChatCompletionsModel("any", base_url=url, proxy=False)
        runner = Runner(LlmAgent("talker", model=model))
        await asyncio.gather(*(runner.run("Hello") for _ in range(max(STREAMS))))  # To connect.
        for streams in STREAMS:
            for label, batching.BUSY in (("off", float("inf")), ("on", busy)):
                first, later, cpu = await measure(runner, streams)
                delays = [*percentiles(first, 0.5, 0.95), *percentiles(later, 0.5, 0.95, 0.99, 1)]
                print(
                    f"| {scheme} | {streams} | {label} | {cpu * 1e6:.0f} | {' | '.join(delays)} |"
                )


def main():
    with tempfile.TemporaryDirectory() as folder:
        # aiohttp reads this variable when it is imported, which is at the first request.
        pem = os.environ["SSL_CERT_FILE"] = f"{folder}/server.pem"
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=any"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
        subprocess.run(command, check=True, capture_output=True)
        listeners = {scheme: socket.create_server(("127.0.0.1", 0)) for scheme in ("http", "https")}
        server = multiprocessing.Process(target=serve, args=(listeners, pem), daemon=True)
        server.start()
        asyncio.run(compare(listeners))


if __name__ == "__main__":
    main()
