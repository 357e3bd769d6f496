"""A plain a2a-sdk server, which imports nothing of Retinue's. Start it with `harness.serve()`.

The last line of a message picks what the agent does: see the methods of `Script`. Any other
message is echoed. Each prefix in `app` serves the same agent in another way. `GET /log` lists the
messages and cancellations that arrived.
"""

import asyncio
import logging
import os
import socket
import sys
import threading

import uvicorn
from a2a.helpers import (
    new_data_part,
    new_raw_part,
    new_task_from_user_message,
    new_text_message,
    new_url_part,
)
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Part
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

CARD = "/.well-known/agent-card.json"
LOG = []
SETTINGS = {}


class Script:
    def __init__(self, task, headers):
        self.task = task
        self.headers = headers

    def note(self, text):
        return self.task.new_agent_message([Part(text=text)])

    async def write(self, text, id="answer", append=False):
        await self.task.add_artifact([Part(text=text)], id, append=append)

    async def pieces(self):
        """Streams an artifact, sends it again whole, and then once more as the final status."""
        await self.task.start_work(self.note("Looking."))
        for number, piece in enumerate(["It ", "is ", "sunny"]):
            await self.write(piece, append=number > 0)
            await asyncio.sleep(0.01)
        await self.write("It is sunny.")
        await self.task.complete(self.note("It is sunny."))

    async def revise(self):
        await self.write("Draft")
        await self.write("Sources", id="sources")
        await self.write("Final")
        await self.task.complete()

    async def files(self):
        data = new_data_part({"order": 7, "price": 1.5})
        link, image = new_url_part("https://example.com/a.pdf"), new_raw_part(b"123", "image/png")
        await self.task.add_artifact([Part(text="Found:"), data, link, image])
        await self.task.complete()

    async def status(self):
        await self.task.complete(self.note("Only a status."))

    async def remark(self):
        await self.task.start_work(self.note("Only a remark."))
        await self.task.complete()

    async def nothing(self):
        await self.task.complete()

    async def ask(self):
        await self.write("Forecast", id="title")
        await self.task.requires_input(self.note("Which city?"))

    async def login(self):
        await self.task.requires_auth()

    async def fail(self):
        await self.write("Half an ans")
        await self.task.failed(self.note(f"Out of credit {self.headers.get('authorization', '')}"))

    async def reject(self):
        await self.task.reject(self.note("Not my field"))

    async def crash(self):
        raise RuntimeError("A bug")

    async def hang(self):
        await self.write("Working")
        await asyncio.Event().wait()

    async def flood(self):
        await self.write("x" * 200_000)
        await self.task.complete()


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        text, headers = context.get_user_input(), context.call_context.state["headers"]
        waiting = context.current_task
        entry = {"text": text, "context": context.context_id, "task": context.task_id}
        entry["message"] = context.message.message_id
        LOG.append({"kind": "answer" if waiting else "message", **entry, "headers": headers})
        word = text.rpartition("\n")[2]
        if word == "direct":
            await event_queue.enqueue_event(new_text_message("No task needed."))
            return
        if word == "dawdle":
            await asyncio.sleep(0.3)
            word = "hang"
        # On an answer, this repeats the status that asked, as some real agents do.
        await event_queue.enqueue_event(waiting or new_task_from_user_message(context.message))
        script = Script(TaskUpdater(event_queue, context.task_id, context.context_id), headers)
        await script.task.start_work()
        if word.isalpha() and word in vars(Script) and word not in ("note", "write"):
            await getattr(script, word)()
        else:
            await script.write(f"echo: {text}")
            await script.task.complete()

    async def cancel(self, context, event_queue):
        LOG.append({"kind": "cancel", "task": context.task_id})
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def agent(url, binding="JSONRPC", version="1.0", streaming=True):
    card = AgentCard(
        name="weather",
        description="Knows the weather.",
        version="1",
        capabilities=AgentCapabilities(streaming=streaming),
        supported_interfaces=[
            AgentInterface(url=f"{url}/rpc", protocol_binding=binding, protocol_version=version)
        ],
    )
    handler = DefaultRequestHandler(Executor(), InMemoryTaskStore(), card)
    if binding == "JSONRPC":
        routes = create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=version == "0.3")
    else:
        routes = create_rest_routes(handler, path_prefix="/rpc")
    return Starlette(routes=[*create_agent_card_routes(card), *routes])


def unreliable(app):
    """Obeys `POST /settings`: `status` turns POSTs away, `cut` ends a stream after that many
    events, and `then` is the status from there on."""

    async def wrapped(scope, receive, send):
        events = 0

        async def cutting(message):
            nonlocal events
            if events > SETTINGS.get("cut", events):
                return
            events += message.get("body", b"").startswith(b"data:")
            if events > SETTINGS.get("cut", events):
                SETTINGS["status"] = SETTINGS.get("then")
                message = {"type": "http.response.body"}
            await send(message)

        if scope["method"] == "POST" and SETTINGS.get("status"):
            await Response(status_code=SETTINGS["status"])(scope, receive, send)
        else:
            await app(scope, receive, cutting)

    return wrapped


async def log(request):
    return JSONResponse(LOG)


async def settings(request):
    SETTINGS.clear()
    SETTINGS.update(await request.json())
    return JSONResponse({})


def app(port):
    url, alias = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
    cards = {
        "html": Response("<html>"),
        "list": JSONResponse([]),
        "bare": JSONResponse({"name": "bare"}),
        "zipped": Response("{}", headers={"content-encoding": "gzip"}),
        "moved": RedirectResponse(f"{url}{CARD}"),
        "emigrated": RedirectResponse(f"{alias}{CARD}"),
    }
    return Starlette(
        routes=[
            Route("/log", log),
            Route("/settings", settings, methods=["POST"]),
            *(Route(f"/{name}{CARD}", response) for name, response in cards.items()),
            Mount("/rest", agent(f"{url}/rest", binding="HTTP+JSON")),
            Mount("/polled", agent(f"{url}/polled", streaming=False)),
            Mount("/old", agent(f"{url}/old", version="0.3")),
            Mount("/aliased", agent(f"{alias}/aliased")),
            Mount("/unreliable", unreliable(agent(f"{url}/unreliable"))),
            Mount("", agent(url)),
        ]
    )


def end_with_parent():
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    logging.disable()
    threading.Thread(target=end_with_parent, daemon=True).start()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    server = uvicorn.Server(uvicorn.Config(app(port), lifespan="off"))
    print(port, flush=True)
    server.run([listener])
