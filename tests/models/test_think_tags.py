"""Reasoning that a server leaves in the text of a Chat Completions reply."""

import pytest

from retinue.models.chat_reader import ChatReader
from tests.models.harness import Recorder, answer, parse, split
from tests.support.provider import DONE, Say, delta


@pytest.mark.parametrize(
    ("written", "finish", "thought", "text"),
    [
        ("<think>a < b</think>\n\nFour", "stop", "a < b", "Four"),
        ("\n<think></think><think>", "stop", "", "<think>"),
        ("<think>Hm</think>", "stop", "Hm", ""),
        ("<think>Cut sho", "length", "Cut sho", ""),
        ("<think> is a tag</", "stop", " is a tag", "<think> is a tag</"),
        ("Use <think>x</think>", "stop", "", "Use <think>x</think>"),
        ("  <thinker>", "stop", "", "  <thinker>"),
        (" <thi", "stop", "", " <thi"),
    ],
)
def test_tags_at_the_start_are_reasoning_wherever_the_stream_is_cut(written, finish, thought, text):
    places = range(len(written))
    for cuts in [*([at] for at in places), places]:
        events = Recorder()
        reader = ChatReader("origin", events.emit)
        deltas = [delta(content=piece) for piece in split(written, cuts)]
        reader.feed(parse([*deltas, delta(finish), DONE]))
        assert reader.response().text == "".join(events.texts("text_delta")) == text
        assert "".join(events.texts("reasoning_delta")) == thought


async def test_a_model_returns_only_the_answer():
    assert (await answer(Say('<think>Four, {say}.</think>\n{"n": 4}'))).text == '{"n": 4}'
