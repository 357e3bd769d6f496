"""Random conversations pass between every two protocols, and no server refuses a request.

Two agents hand the conversation to and fro, and also change models in the middle of a turn, as
they would on a fallback. Each server checks its own rules and signatures, and each request is
checked against the vendor's types.
"""

import asyncio
import json
import os
import random
from contextlib import suppress
from itertools import pairwise, product

import pytest

from retinue import FunctionTool, LlmAgent, ReplyCutOff, RetinueError, Runner, ToolCall
from tests.models import sdk_types
from tests.models.harness import IMAGE, PDF
from tests.support.protocols import PROVIDERS
from tests.support.provider import Say, call, error

SEEDS = range(40 if os.environ.get("RETINUE_TEST_WHOLE") else 2)
TEXTS = ["", " \n", "Yes.", "Two words ", "é\u2028🙂", '{"$ref": "#/a"}']


class Conversation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.stuck = asyncio.Event()

    def reply(self, body):
        choose, chance = self.random.choice, self.random.random()
        if chance < 0.05:
            return error(400, "The run fails here.")
        target = "desk" if "You are the expert" in json.dumps(body) else "expert"
        calls = [
            *[call("look", what=what) for what in ("text", "nothing", "media", "fault")],
            call("transfer_to_agent", agent_name=target),
            call("no such tool!"),
            call("hang"),
            ToolCall("look", raw='{"what": "te'),
        ]
        made = self.random.choices(calls, [3, 2, 3, 2, 5, 1, 1, 1], k=choose([0, 0, 1, 1, 2, 3]))
        finish = "length" if chance > 0.95 else None
        return Say(choose(TEXTS), made, choose(["", "Let me think."]), finish)

    def look(self, what: str):
        """Look at something."""
        if what == "fault":
            raise OSError
        return {"text": {"$ref": "#/a"}, "nothing": "", "media": ["Here", IMAGE, PDF]}[what]

    async def hang(self):
        """Never end."""
        self.stuck.set()
        await asyncio.Event().wait()

    async def hold(self, first, second):
        def agent(name, own, other, **options):
            return LlmAgent(
                name=name,
                instruction=f"You are the {name}.",
                model=lambda ctx: own if self.random.random() < 0.7 else other,
                tools=[FunctionTool(fn, idempotent=True) for fn in (self.look, self.hang)],
                **options,
            )

        desk = agent("desk", first, second, sub_agents=[agent("expert", second, first)])
        async with Runner(desk) as runner:
            for _ in range(5):
                media = self.random.sample([IMAGE, PDF], self.random.choice([0, 0, 1, 2]))
                self.stuck.clear()
                run = asyncio.create_task(runner.run("And now?", session_id="s", media=media))
                stuck = asyncio.create_task(self.stuck.wait())
                await asyncio.wait([run, stuck], return_when=asyncio.FIRST_COMPLETED)
                for task in (run, stuck):
                    task.cancel()
                    with suppress(asyncio.CancelledError):
                        try:
                            await task
                        except ReplyCutOff:
                            continue
                        except RetinueError as failure:
                            assert "fails here" in str(failure) or "malformed" in str(failure)


@pytest.mark.parametrize("pair", list(product(PROVIDERS, repeat=2)), ids="-".join)
async def test_every_request_is_accepted(pair):
    with PROVIDERS[pair[0]]() as first, PROVIDERS[pair[1]]() as second:
        for seed in SEEDS:
            conversation = Conversation(f"{pair}{seed}")
            first.script = second.script = conversation.reply
            old = "gemini-2.5" if pair[1] == "gemini" and seed % 2 else "test-model"
            await conversation.hold(first.model(), second.model(old))
            assert first.refused + second.refused == [], f"seed {seed}"
    for protocol, provider in zip(pair, (first, second), strict=True):
        assert provider.requests
        for body in provider.requests:
            sdk_types.check(protocol, body)


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(inner) for key, inner in value.items() if key != "cache_control"}
    return [unmarked(each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("protocol", PROVIDERS)
async def test_each_request_starts_as_the_one_before_it_did(protocol):
    look = Say("Wait.", [call("look", what="media"), call("look", what="fault")], "Hm")
    with PROVIDERS[protocol]([look, look, Say("Done.", reasoning="So")] * 2) as provider:
        tools = [FunctionTool(Conversation(0).look, idempotent=True)]
        runner = Runner(
            LlmAgent(name="a", instruction="Look.", model=provider.model(), tools=tools)
        )
        for _ in range(2):
            await runner.run("And now?", session_id="s", media=[IMAGE])
    bodies = unmarked(provider.requests)
    [field] = bodies[0].keys() & {"messages", "input", "contents"}
    for before, after in pairwise(bodies):
        start = after | {field: after[field][: len(before[field])]}
        assert json.dumps(start) == json.dumps(before)
