"""Streams the script's replies as Chat Completions, to a client that sends the right history."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from benchmarks.conversations import text_of

from .script import given

TOKEN = 4  # Characters in a delta.


def tokens(text):
    return [text[start : start + TOKEN] for start in range(0, len(text), TOKEN)]


def frames(reply, id):
    """What to write, one item at a time."""

    def frame(choices, **more):
        chunk = {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
        return b"data: %b\n\n" % json.dumps(chunk | {"choices": choices} | more).encode()

    def delta(finish=None, **fields):
        return frame([{"index": 0, "delta": fields, "finish_reason": finish}])

    sent = [delta(role="assistant", content=""), *(delta(content=t) for t in tokens(reply.text))]
    for index, call in enumerate(reply.calls):
        start = {"id": f"{id}_{index}", "type": "function"}
        parts = [start | {"function": {"name": call.name, "arguments": ""}}]
        parts += [{"function": {"arguments": t}} for t in tokens(json.dumps(call.arguments))]
        sent += [delta(tool_calls=[{"index": index} | part]) for part in parts]
    usage = {"prompt_tokens": 1000, "completion_tokens": len(sent)}
    usage["total_tokens"] = sum(usage.values())
    end = delta("tool_calls" if reply.calls else "stop") + frame([], usage=usage)
    return [*sent, end + b"data: [DONE]\n\n"]


def as_sent(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(each["name"], given(json.loads(each["arguments"]))) for each in functions]
    return message["role"], text_of(message).strip(), calls


class Provider:
    """`answered` counts good requests, and `faults` describes the others."""

    def __init__(self, script, pace):
        self.pace, self.answered, self.faults = pace, 0, []
        self.tools = {tool.__name__ for tool in script.tools}
        self.histories, self.answers = [], {}
        for number, turns in enumerate(script.conversations):
            self.histories.append(history := [("system", script.instruction.strip(), [])])
            for turn in turns:
                history.append(("user", turn.message.strip(), []))
                for reply in turn.replies:
                    self.answers[number, len(history)] = frames(reply, f"r{number}_{len(history)}")
                    calls = [(call.name, call.arguments) for call in reply.calls]
                    history.append(("assistant", reply.text.strip(), calls))
                    history += [("tool", call.result.strip(), []) for call in reply.calls]

    def answer_to(self, body):
        sent = [*map(as_sent, body["messages"])]
        number = int(sent[1][1].partition(".")[0])
        for found, wanted in zip(sent, self.histories[number], strict=False):
            if found != wanted:
                raise ValueError(f"sent {found!r:.300} in place of {wanted!r:.300}")
        if {tool["function"]["name"] for tool in body.get("tools", ())} != self.tools:
            raise ValueError("did not offer every tool")
        if not body.get("stream") or (number, len(sent)) not in self.answers:
            raise ValueError("asked out of turn, or for no stream")
        return self.answers[number, len(sent)]

    async def complete(self, request):
        try:
            *paced, last = self.answer_to(await request.json())
        except (ValueError, LookupError) as fault:
            self.faults.append(str(fault))
            raise web.HTTPBadRequest(text=str(fault)) from None
        self.answered += 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for frame in paced:
            await response.write(frame)
            await asyncio.sleep(self.pace)
        await response.write_eof(last)
        return response

    @asynccontextmanager
    async def serving(self):
        """Gives the base URL."""
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self.complete)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        finally:
            await runner.cleanup()
