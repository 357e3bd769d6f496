"""What a plain function under test calls: `delegate`, `call_tool` and `call_model`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from retinue.analysis.messages import delegation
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
    as_agent_error,
    as_text,
    ask_model,
    choices,
    fix_surrogates,
    invoke,
    resolve_model,
    to_jsonable,
)
from retinue.testing.function.host import FunctionHost, Verb
from retinue.testing.replay.filter import ToolCrash
from retinue.testing.replay.recording import CALL_MODEL
from retinue.testing.system import watch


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

    The names `delegate`, `call_agent` and `handoff` delegate to the argument `to`, `agent`,
    `target` or `name`, and `agent.NAME` to that agent. The message is the argument `message`,
    `task`, `query`, `input`, `prompt` or `request`. They return `{"reply": text, "agent": name}`,
    or `{"__unknown_agent__": name}`. A tool's failure raises `ToolError`.
    """
    given = to_jsonable(dict(arguments or {}), lenient=True)

    async def verb(ctx: InvocationContext) -> Any:
        members = _members(ctx)
        meant = None if live else delegation(name, given)
        if name in members and list(given) == ["request"]:
            meant = name, as_text(given["request"])
        if meant is None:
            return await _use(ctx, CalledTool(name, live), given)
        to, text = meant[0], await _delegate(ctx, *meant)
        return {"reply": text, "agent": to} if to in members else {"__unknown_agent__": to}

    return _submit(verb).result()


def call_model(provider: str, model: str, request: Mapping[str, Any]) -> Any:
    """Return the recorded response to `request`, or where calls are live, `{"text": reply}`.

    A live call sends the request's `prompt`, or its `messages` of `role` and `content`.
    """
    given = to_jsonable({"provider": provider, "model": model, "request": request}, lenient=True)
    return _submit(partial(_use, tool=_CalledModel(CALL_MODEL), given=given)).result()


def _submit(verb: Verb) -> Future[Any]:
    test = watch.current()
    if test is None or test.host is None:
        raise UsageError(
            "delegate, call_tool and call_model work only while a plain function is under test. "
            "Run it with run_multiagent or `retinue multiagent run`. An agent uses ctx.call."
        )
    return test.host.submit(verb)


def _members(ctx: InvocationContext) -> Mapping[str, Any]:
    assert isinstance(ctx.agent, FunctionHost)
    return ctx.agent.members


async def _delegate(ctx: InvocationContext, to: str, message: Any) -> str:
    to, text = fix_surrogates(str(to)), as_text(to_jsonable(message, lenient=True))
    if to in _members(ctx):
        return (await ctx.call(_members(ctx)[to], text)).text
    call = ToolCall("delegate", {"to": to, "message": text})
    return (await ctx.call_tool(_Refusal(call.name), call)).text


async def _use(ctx: InvocationContext, tool: BaseTool, given: dict[str, Any]) -> Any:
    """Make the call as a model would, so that filters and the journal see it as any other."""
    result = await ctx.call_tool(tool, ToolCall(tool.name, given, f"call{len(ctx.run_log.done)}"))
    if result.is_error:
        raise ToolError(result.text)
    return result.output


class CalledTool(BaseTool):
    """A tool that a plain function calls. The function sees its errors, so none leaves a doubt."""

    return_direct = quiet = True
    max_result = None
    fails_with = ToolError  # What `chaos` raises in its place.

    def __init__(self, name: str, fn: Callable[..., Any] | None = None) -> None:
        super().__init__(name)
        self.name = name  # No provider sees the name, so it need not be an identifier.
        self.fn = fn

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, "", {"type": "object"})

    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        if self.fn is None:
            error = f"The tool {self.name!r} cannot run live. Give call_tool its function as live=."
            ctx.abort(UsageError(error))
        try:
            return await invoke(ctx, self.fn, **arguments)
        except ToolError:
            raise
        except Exception as error:
            raise ToolCrash(as_agent_error(error, ctx.path).reason) from error


class _Refusal(CalledTool):
    is_control_flow = idempotent = True

    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        to = arguments["to"]
        raise BadCall(f"There is no agent {to!r}. {choices(to, _members(ctx))}", unknown_agent=to)


class _CalledModel(CalledTool):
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
        live = resolve_model(ctx, f"{arguments['provider']}:{arguments['model']}".strip(":"))
        asked = ModelRequest(instruction="\n\n".join(rules), messages=messages)
        return {"text": (await ask_model(live, asked, ctx)).text}
