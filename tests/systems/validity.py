"""G6, stated afresh: a request is valid for any provider, and true to the conversation."""

from collections.abc import Sequence

from retinue import InvocationContext, Message, ModelRequest

SUMMARISE = "Sum it up."


def check_request(request: ModelRequest, ctx: InvocationContext) -> None:
    agent, turns, said = ctx.agent, request.messages, ctx.messages
    reader = "" if request.instruction == SUMMARISE else agent.name
    _check_shape(turns)
    _check_own_turns(turns, reader, said)
    _check_labels(turns, reader, said)
    whole = getattr(agent, "include_previous_history", True) and not getattr(agent, "history", None)
    if whole:
        _check_nothing_is_missing(turns, reader, said)
    if reader:
        assert any(ctx.message in t.text for t in turns if t.role == "user"), "no user message"


def _check_shape(turns: Sequence[Message]) -> None:
    assert turns and turns[0].role == "user", "the first turn is not the user's"
    assert turns[-1].role != "assistant", "the last turn is the assistant's"
    ids = [call.id for turn in turns for call in turn.tool_calls]
    assert len(set(ids)) == len(ids), "a call id is used twice"
    unanswered: list[str] = []
    previous = ""
    for turn in turns:
        if turn.role == "tool":
            assert turn.call_id in unanswered, "a result answers no open call"
            unanswered.remove(turn.call_id)
        else:
            assert not unanswered, "a call is not beside its result"
            assert turn.role != previous, f"two {turn.role} turns in a row"
            assert turn.text.strip() or turn.tool_calls, "an empty turn"
            unanswered = [call.id for call in turn.tool_calls]
        previous = turn.role
    assert not unanswered, "a call has no result"


def _check_own_turns(turns: Sequence[Message], reader: str, said: list[Message]) -> None:
    own = [m for m in said if m.role == "assistant" and m.agent == reader]
    paragraphs = {part for message in own for part in message.text.split("\n\n")}
    calls = [call for message in own for call in message.tool_calls]
    results = {message.call_id: message for message in said if message.role == "tool"}
    for turn in turns:
        if turn.role == "assistant":
            assert set(turn.text.split("\n\n")) - {""} <= paragraphs, "words that it never said"
            assert all(call in calls for call in turn.tool_calls), "a call that it never made"
        elif turn.role == "tool" and turn.call_id in results:
            assert turn == results[turn.call_id], "a result was changed"
        elif turn.role == "tool":
            assert turn.is_error and "interrupted" in turn.text, "a result was invented"


def _check_labels(turns: Sequence[Message], reader: str, said: list[Message]) -> None:
    heard = {part for turn in turns if turn.role == "user" for part in turn.text.split("\n\n")}
    for message in said:
        if message.role == "assistant":
            assert message.text not in heard, f"{message.agent}'s words pass for the user's"
        elif message.role == "user" and message.agent not in ("", reader):
            shared = any(m.text == message.text and m.agent == reader for m in said)
            assert shared or message.text not in heard, f"a note to {message.agent} leaked"


def _check_nothing_is_missing(turns: Sequence[Message], reader: str, said: list[Message]) -> None:
    """All that was said is there, in order, on the right side and under its author's name."""
    results = {message.call_id: message for message in said if message.role == "tool"}
    facts: list[tuple[str, str]] = []
    for message in said:
        if message.role == "user" and message.agent in ("", reader):
            facts.append(("user", message.text))
        elif message.transfer:
            facts += [("user", f"[{message.agent}]"), ("user", message.transfer)]
        elif message.role == "assistant" and message.agent == reader:
            facts += [("assistant", message.text), *(("tool", c.id) for c in message.tool_calls)]
        elif message.role == "assistant":
            facts.append(("user", message.text and f"[{message.agent}]: {message.text}"))
            for call in message.tool_calls:
                result = results.get(call.id)
                if not (result and result.quiet):
                    outcome = result.text if result else "interrupted"
                    facts += [
                        ("user", f"[{message.agent}]"),
                        ("user", call.name),
                        ("user", outcome),
                    ]
    rest = [(turn.role, turn.call_id or turn.text) for turn in turns]
    for role, text in (fact for fact in facts if fact[1]):
        while rest and not (rest[0][0] == role and text in rest[0][1]):
            del rest[0]
        assert rest, f"{text!r} is missing, or out of order"
        rest[0] = role, rest[0][1].partition(text)[2]
