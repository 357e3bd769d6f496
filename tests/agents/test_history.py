import pytest

from retinue import (
    AgentError,
    ChainAgent,
    ContextOverflow,
    LimitExceeded,
    Limits,
    LlmAgent,
    Media,
    ModelResponse,
    Runner,
    Summary,
    Window,
)
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.support.parts import always, fails, read, run
from tests.support.provider import Provider


def look_up(city: str):
    return f"Sun in {city}"


async def test_a_window_keeps_the_last_messages():
    runner = Runner(agent := always("a", "Hi", history=Window(3)))
    for message in "One", "Two", "Three":
        await runner.run(message, session_id="s")
    assert read(agent) == [("user", "Two"), ("assistant", "Hi"), ("user", "Three")]


@pytest.mark.parametrize("size", range(1, 11))
@pytest.mark.parametrize("blunt", [False, True])
async def test_no_cut_separates_a_call_from_its_result(size, blunt):
    def history(messages):
        return messages[-size:] if size % 2 else messages[:size]

    turn = [[call("look_up", city="Faro"), call("look_up", city="Beja")], "Warm"]
    with Provider(turn * 3) as provider:
        options = {"history": history if blunt else size, "tools": [look_up]}
        runner = Runner(LlmAgent("a", model=provider.model(), **options))
        for number in range(3):
            await runner.run(f"Question {number}", session_id="s")

    assert not provider.refused and "interrupted" not in str(provider.requests)
    assert blunt or "Question 2" in str(provider.requests[-1])


async def test_a_function_may_be_async_and_take_the_context():
    async def only_users(messages, ctx):
        return [m for m in messages if m.role == ctx.state["role"]]

    agent = always("a", "Hi", history=only_users)
    await run(ChainAgent("c", sub_agents=[always("b", "Noise"), agent]), state={"role": "user"})
    assert read(agent) == [("user", "Hello")]

    with pytest.raises(AgentError, match="must return a list of Messages"):
        await run(always("a", "Hi", history=lambda messages: None))


async def test_a_summary_is_paid_for_once_and_builds_on_the_last():
    writer = FunctionModel(lambda request: f"Summary {len(writer.requests)}")
    agent = always("a", "Hi", history=Summary(after=6, keep=1, model=writer))
    runner = Runner(agent)
    paid = [(await runner.run(f"Q{n}", session_id="s")).usage.requests for n in range(8)]

    assert paid == [1, 1, 1, 2, 1, 1, 2, 1]
    again = writer.requests[1].messages[0].text
    assert "Summary 1" in again and "Q3" in again and "Q2" not in again
    assert read(agent)[0][1].endswith("Summary 2\n\nQ6")
    session = await runner.session_service.get_session(session_id="s")
    assert (session.state, len(session.messages)) == ({}, 16)


async def test_a_resume_does_not_summarise_again():
    writer = FunctionModel(lambda request: "Short")
    answers = iter([OSError("down"), "Hi"])
    model = FunctionModel(lambda request: next(answers))
    agent = LlmAgent("a", model=model, history=Summary(after=2, keep=1, model=writer))
    runner = Runner(ChainAgent("c", sub_agents=[fails("x", 0), fails("y", 0), agent]))
    with pytest.raises(AgentError, match="down"):
        await runner.run("Go", session_id="s")

    assert ((await runner.resume("s")).text, len(writer.requests)) == ("Hi", 1)
    assert model.requests[0] == model.requests[1]


def small_window(most):
    """A model that refuses a request of more than `most` messages."""

    def answer(request):
        return ContextOverflow("Too long") if len(request.messages) > most else "Hi"

    return FunctionModel(answer)


@pytest.mark.parametrize("history", [Window(99), list, Summary(model=FunctionModel(lambda r: "S"))])
async def test_a_request_that_overflows_is_shortened_by_the_history(history):
    runner = Runner(agent := LlmAgent("a", model=small_window(5), history=history))
    for number in range(8):
        assert (await runner.run(f"Q{number}", session_id="s")).text == "Hi"
    assert read(agent)[-1][1].endswith("Q7") and len(read(agent)) <= 5


@pytest.mark.parametrize(("history", "told"), [(None, "Too long.*history="), (9, "Shorten the")])
async def test_a_request_that_cannot_be_shortened_fails_and_can_be_resumed(history, told):
    runner = Runner(agent := LlmAgent("a", model=small_window(0), history=history))
    with pytest.raises(AgentError, match=told):
        await runner.run("Go", session_id="s")
    agent.model = small_window(9)
    assert (await runner.resume("s")).text == "Hi"


async def test_a_summary_that_was_cut_fails_and_a_resume_asks_again():
    writer = ScriptedModel([ModelResponse("They said", finish="length"), "They said hello"])
    runner = Runner(agent := always("a", "Hi", history=Summary(model=writer, after=2, keep=1)))
    await runner.run("One", session_id="s")
    with pytest.raises(AgentError, match="summary was cut"):
        await runner.run("Two", session_id="s")
    await runner.resume("s")
    assert "They said hello" in str(read(agent))


def reads_up_to(characters, answer="Gist"):
    def reply(request):
        return ContextOverflow("Too long") if len(text_of(request)) > characters else answer

    return FunctionModel(reply)


def text_of(request):
    return "".join(message.text for message in request.messages)


def refused(model, characters):
    return [text_of(request) for request in model.requests if len(text_of(request)) > characters]


@pytest.mark.parametrize("sizes", [[900] * 20, [10, 30_000, *[10] * 18]])
async def test_a_summary_is_written_in_pieces_that_fit_and_misses_nothing(sizes):
    writer = reads_up_to(2000)
    runner = Runner(always("a", "Hi", history=Summary(after=10, keep=2, model=writer)))
    words = [[f"w{turn}.{n}." for n in range(size // 8)] for turn, size in enumerate(sizes)]
    for message in words:
        await runner.run(" ".join(message), session_id="s")

    too_long = refused(writer, 2000)
    accepted = [text for text in map(text_of, writer.requests) if text not in too_long]
    assert 0 < len(too_long) == len(set(too_long)) <= 6
    assert all("Gist" in text for text in accepted[1:])
    summarised = [word for word in " ".join(accepted).split() if word.startswith("w")]
    expected = [word for message in words[:14] for word in message]
    assert summarised[: len(expected)] == expected


@pytest.mark.parametrize("history", [Window(40), Summary(), Summary(after=8, keep=2)])
async def test_no_request_that_overflowed_is_sent_again(history):
    model = reads_up_to(4000, "Hi")
    runner = Runner(LlmAgent("a", model=model, history=history))
    for turn in range(25):
        assert (await runner.run(f"{turn} " + "x" * 1500, session_id="s")).text == "Hi"
    assert len(refused(model, 4000)) == len(set(refused(model, 4000))) > 0


@pytest.mark.parametrize("history", [Window(20), Summary()])
async def test_a_result_that_cannot_be_shortened_is_sent_once(history):
    model = reads_up_to(4000, call("look_up", city="x" * 5000))
    with pytest.raises(AgentError, match="max_result"):
        await run(LlmAgent("a", model=model, tools=[look_up], history=history))
    assert len(model.requests) == 2


async def test_a_summariser_that_takes_nothing_fails_one_turn_and_not_the_next():
    writer = reads_up_to(0)
    runner = Runner(agent := always("a", "Hi", history=Summary(after=4, keep=1, model=writer)))
    for turn in range(2):
        await runner.run(f"{turn} " + "x" * 1000, session_id="s")
    with pytest.raises(AgentError, match="summariser refused"):
        await runner.run("Three", session_id="s")

    assert (await runner.run("Four", session_id="s")).text == "Hi"
    assert "left out" in read(agent)[0][1]
    assert len(writer.requests) == len(set(refused(writer, 0))) < 8


async def test_a_resume_with_a_better_summariser_loses_nothing():
    history = Summary(after=2, keep=1, model=reads_up_to(0))
    runner = Runner(agent := always("a", "Hi", history=history))
    await runner.run("My name is Ann. " * 100, session_id="s")
    with pytest.raises(AgentError, match="summariser refused"):
        await runner.run("Two", session_id="s")
    history.model = reads_up_to(9999)
    await runner.resume("s")
    assert "left out" not in read(agent)[0][1]
    assert "".join(map(text_of, history.model.requests)).count("Ann") == 100


async def test_pieces_that_were_paid_for_outlive_a_turn_that_hit_its_limit():
    writer = reads_up_to(1000)
    agent = always("a", "Hi", history=Summary(after=2, keep=1, model=writer))
    runner = Runner(agent, limits=Limits(model_calls=12))
    await runner.run(" ".join(f"w{n}" for n in range(2000)), session_id="s")
    with pytest.raises(LimitExceeded):
        await runner.run("Two", session_id="s")
    assert (await runner.run("Three", session_id="s")).text == "Hi"
    assert len(writer.requests) == len(set(map(text_of, writer.requests)))


async def test_each_piece_of_a_summary_has_its_files_and_a_refused_one_is_named():
    seen = []

    def write(request):
        names = [item.name for message in request.messages for item in message.media]
        if len(text_of(request)) > 1500 or "huge.png" in names:
            raise ContextOverflow("Too long.")
        seen.extend(names)
        return "Gist"

    agent = always("a", "Hi", history=Summary(after=6, keep=1, model=FunctionModel(write)))
    runner = Runner(agent)
    for name in "one.png", "two.png", "huge.png", "last.png":
        image = Media.from_bytes(b"\x89PNG\r\n\x1a\n", name)
        await runner.run(
            "word " * (9 if name == "huge.png" else 200), session_id="s", media=[image]
        )
    assert seen == ["one.png", "two.png"]
    assert "refused these files" in read(agent)[0][1] and "huge.png" in read(agent)[0][1]
