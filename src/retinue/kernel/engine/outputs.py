"""Replies to and from their stored form, with typed outputs intact."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from retinue.kernel.engine.frame import Frame
from retinue.kernel.interfaces import BaseAgent
from retinue.kernel.journal.records import Done
from retinue.kernel.journal.results import stored_reply
from retinue.kernel.types.errors import StateError
from retinue.kernel.types.jsonable import as_text, check_size, copy_json, to_jsonable
from retinue.kernel.types.media import Media, as_media
from retinue.kernel.types.messages import Message, Reply
from retinue.kernel.types.results import read_result
from retinue.kernel.types.secrets import get_logger

Typed = dict[int, tuple[Any, Any]]

logger = get_logger("retinue")
_parsers: dict[str, Callable[[Any], Any]] = {}  # For each schema that this process has met.


def as_reply(result: Any, agent: str) -> Reply:
    """Whatever an agent returned, as a reply. Data becomes the output, and its JSON the text."""
    if type(result) is str:
        return Reply(result, result, agent)
    if result is None:
        return Reply("", "", agent)
    if not isinstance(result, Reply):
        result = _with_files(result) if _has_files(result) else Reply("", result)
    text, output = result.text, result.output
    if output is None:
        output = text
    elif not text:
        text = as_text(_data(output, agent))
    if text is result.text and output is result.output and result.agent:
        return result  # type: ignore[no-any-return]
    return result.replace(text=text, output=output, agent=result.agent or agent)  # type: ignore[no-any-return]


def _has_files(result: Any) -> bool:
    parts = result.values() if isinstance(result, dict) else result
    return Media in map(type, parts if isinstance(result, dict | list | tuple) else [result])


def _with_files(result: Any) -> Reply:
    output, media = read_result(result)
    return Reply("", output, media=media)


def from_hook(result: Any, inner: Reply | None, agent: BaseAgent) -> Reply:
    """What a hook returned in place of `inner`, with a text and an output that agree."""
    typed = agent.output_schema is not None
    if inner is not None and isinstance(result, Reply):
        same_text, same_output = result.text == inner.text, result.output is inner.output
        if same_text and same_output:
            return result
        if same_output:
            result = result.replace(output=None, said=False)
        elif same_text and typed:
            result = result.replace(text="")
    reply = as_reply(result, agent.name)
    if not (typed and reply.text) or type(reply.output) is agent.output_schema is not str:
        return reply
    data = _data(reply.output, agent.name)
    with suppress(msgspec.DecodeError):
        data = _json_in(data) if type(data) is str and agent.output_schema is not str else data
    return reply.replace(output=agent.parse_output(data), agent=agent.name)


def _json_in(text: str) -> Any:
    return msgspec.json.decode(text.strip().strip("`").removeprefix("json"))


def store(frame: Frame, reply: Reply) -> Reply:
    """`reply` as a record holds it. Its files, and the origin of its types, go to `frame`."""
    if reply.media:
        frame.say(Message("assistant", agent=reply.agent, media=as_media(reply.media)))
        reply = reply.replace(media=())
    text, output = to_jsonable(reply.text), reply.output
    if type(text) is not str:
        raise StateError(f"A reply's text must be a str. Give {text!r:.60} as its output.")
    if output is reply.text:
        return replace(reply, text=text, output=None)
    data, agent = _data(output, reply.agent), frame.node.agent
    is_own = frame.operation.kind == "call" and reply.agent == agent.name
    if agent.output_schema is not None and is_own and type(output) is not str:
        _parsers[schema := _name_of(agent.output_schema)] = agent.parse_output
        frame.types = [agent.name, schema, text]
    elif frame.run.typed:
        frame.types = _types(output, frame.run.typed)
    return reply.replace(text=text, output=None if data == text else data)


def load(done: Done, agents: Mapping[str, BaseAgent], typed: Typed) -> Reply:
    """The reply in `done`, with a fresh output."""
    reply = stored_reply(done)
    if reply.output is None and done.types is None:
        return replace(reply, output=reply.text)
    data = reply.text if reply.output is None else copy_json(reply.output)
    return reply.replace(output=_restore(data, done.types, agents, typed))


def _data(output: Any, agent: str) -> Any:
    try:
        check_size(output)
        return to_jsonable(output)
    except StateError as error:
        hint = " Await it first." if hasattr(output, "__await__") else " Return text or plain data."
        raise StateError(f"The reply of {agent!r} cannot be stored: {error}.{hint}") from None


def _types(output: Any, typed: Typed) -> Any:
    """The origin of a typed output, and a dict of such for data that contains some."""
    if id(output) in typed:
        return typed[id(output)][1]
    if not isinstance(output, dict | list | tuple):
        return None
    items = output.items() if isinstance(output, dict) else enumerate(output)
    return {as_text(to_jsonable(k)): found for k, v in items if (found := _types(v, typed))} or None


def _restore(data: Any, types: Any, agents: Mapping[str, BaseAgent], typed: Typed) -> Any:
    if isinstance(types, dict):
        for key, inner in types.items():
            at = int(key) if isinstance(data, list) else key
            data[at] = _restore(data[at], inner, agents, typed)
    elif types is not None:
        data = _parse(data, agents, *types)
        if type(data) not in (str, int, float, bool, type(None)):
            typed[id(data)] = data, types
    return data


def _parse(data: Any, agents: Mapping[str, BaseAgent], name: str, schema: str, text: str) -> Any:
    """The instance of `schema` whose JSON form is `data`, which agent `name` gave as `text`."""
    parse = _parser(agents.get(name), schema)
    if parse is None:
        logger.warning("%s is not defined in this process, so its JSON form is used.", schema)
        return data
    # The model's own JSON comes first, since a validator may change what it has made before.
    original = None
    with suppress(ValueError):
        original = parse(_json_in(text))
        if to_jsonable(original) == data:
            return original
    try:
        return parse(data)
    except ValueError:
        if original is None:
            raise
        return original


def _parser(agent: BaseAgent | None, schema: str) -> Callable[[Any], Any] | None:
    if agent is not None and agent.output_schema is not None:
        return agent.parse_output
    # The agent is unknown, since the code that made it has finished and is not run again.
    module, _, name = schema.partition(":")
    if parse := getattr(getattr(sys.modules.get(module), name, None), "model_validate_json", None):
        return lambda data: parse(msgspec.json.encode(data))
    return _parsers.get(schema)


def _name_of(schema: Any) -> str:
    if isinstance(schema, type):
        return f"{schema.__module__}:{schema.__qualname__}"
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(schema))
