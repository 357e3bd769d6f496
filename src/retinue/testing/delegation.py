"""What a plain function under test calls: `delegate`, `call_tool` and `call_model`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from retinue.analysis.messages import delegation, last_said
from retinue.kernel import (
    BadCall,
    BaseTool,
    InvocationContext,
    Message,
    ModelRequest,
    ToolCall,
    ToolError,
    ToolSpec,
    UsageError,
    as_text,
    choices,
    fix_surrogates,
    invoke,
    to_jsonable,
)
from retinue.kernel.engine import model
from retinue.testing import watch
from retinue.testing.host import Host, Verb
from retinue.testing.recording import CALL_MODEL


def delegate(to: str, message: str) -> str:
    """Send `message` to the counterparty `to`, from any thread, and return its reply.

    If there is none of that name, the text says so, the function goes on, and the test is broken.
    """
    return str(_submit(partial(_delegate, to=to, message=message)).result())


async def delegate_async(to: str, message: str) -> str:
    """`delegate`, for async code."""
    return str(await asyncio.wrap_future(_submit(partial(_delegate, to=to, message=message))))


def call_tool(
    name: str, arguments: Mapping[str, Any] | None = None, *, live: Callable[..., Any] | None = None
) -> Any:
    """Return the tool's recorded result, or where tools are live, `live(**arguments)`.

    A call that is spelled as a delegation returns `{"reply": text, "agent": name}`, or else
    `{"__unknown_agent__": name}`. A tool's failure raises `ToolError`.
    """
    given = to_jsonable(dict(arguments or {}), lenient=True)

    async def verb(ctx: InvocationContext) -> Any:
        members = _members(ctx)
        meant = None if live else delegation(name, given)
        if name in members and list(given) == ["request"]:
            meant = name, as_text(given["request"])
        if meant is None:
            return await _use(ctx, _Tool(name, live), name, given)
        to, text = meant[0], await _delegate(ctx, *meant)
        return {"reply": text, "agent": to} if to in members else {"__unknown_agent__": to}

    return _submit(verb).result()


def call_model(provider: str, model: str, request: Mapping[str, Any]) -> Any:
    """Return the recorded response to `request`, or where calls are live, `{"text": reply}`.

    A live call sends the request's `prompt`, or its `messages` of `role` and `content`.
    """
    given = to_jsonable({"provider": provider, "model": model, "request": request}, lenient=True)
    return _submit(
        partial(_use, tool=_ModelCall(CALL_MODEL), name=CALL_MODEL, given=given)
    ).result()


def _submit(verb: Verb) -> Future[Any]:
    test = watch.current()
    if test is None or not isinstance(test.host, Host):
        raise UsageError(
            "delegate, call_tool and call_model work only while a plain function is under test. "
            "Run it with run_multiagent or `retinue multiagent run`. An agent uses ctx.call."
        )
    return test.host.submit(verb)


def _members(ctx: InvocationContext) -> Mapping[str, Any]:
    assert isinstance(ctx.agent, Host)
    return ctx.agent.members


async def _delegate(ctx: InvocationContext, to: str, message: Any) -> str:
    members, to, text = (
        _members(ctx),
        fix_surrogates(str(to)),
        as_text(to_jsonable(message, lenient=True)),
    )
    if to in members:
        return (await ctx.call(members[to], text)).text
    refusal = f"There is no agent {to!r}. {choices(to, members)}"
    try:
        return str(await _use(ctx, _Nobody(refusal), "delegate", {"to": to, "message": text}))
    except ToolError:
        return refusal


async def _use(ctx: InvocationContext, tool: BaseTool, name: str, given: dict[str, Any]) -> Any:
    """Make the call as a model would, so that filters and the journal see it as any other."""
    frame = ctx._frame
    call = ToolCall(name, given, f"call{frame.count}")

    async def announce() -> None:
        ctx.say(Message("assistant", "", ctx.agent.name, (call,)))

    await ctx.step("announce", announce, idempotent=True)
    result = await ctx.call_tool(tool, call)
    if result.is_error:
        said = last_said(frame.run.turn.done[f"{frame.key}.{frame.count - 1}"])
        raise ToolError(said.text if said else "")
    return result.output


class _Tool(BaseTool):
    return_direct = quiet = True
    max_result = None

    def __init__(self, name: str, fn: Callable[..., Any] | None = None) -> None:
        super().__init__(name)
        self.name = name  # No provider sees it, so it need not be an identifier.
        self.fn = fn

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, "", {"type": "object"})

    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        if self.fn is None:
            error = f"The tool {self.name!r} cannot run live. Give call_tool its function as live=."
            raise ctx._frame.run.halt(UsageError(error))
        return await invoke(ctx, self.fn, **arguments)


class _Nobody(_Tool):
    is_control_flow = True

    def validate(self, arguments: dict[str, Any]) -> Any:
        raise BadCall(self.name)


class _ModelCall(_Tool):
    idempotent = True

    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        request = arguments["request"]
        turns = request.get("messages") or [{"role": "user", "content": request.get("prompt")}]
        rules = [request["system"]] if "system" in request else []
        rules += [turn["content"] for turn in turns if turn["role"] == "system"]
        messages = [
            Message(turn["role"], as_text(turn["content"] or request))
            for turn in turns
            if turn["role"] != "system"
        ]
        live = model.resolve_model(ctx, f"{arguments['provider']}:{arguments['model']}".strip(":"))
        asked = ModelRequest(instruction="\n\n".join(rules), messages=messages)
        return {"text": (await model.ask_model(live, asked, ctx)).text}
