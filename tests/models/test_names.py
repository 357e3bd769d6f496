"""The manual, the examples and the source name only models that their vendors still serve."""

import inspect
import re
from pathlib import Path
from typing import get_args

ROOT = Path(__file__).parents[2]
NAME = re.compile(
    r"""(?<=["':= ])(?:gpt-\d|o\d\b|claude-[a-z]+-\d|deepseek-[a-z])[\w.-]*(?=["'` \n])"""
)


def current():
    from anthropic.resources.messages.messages import DEPRECATED_MODELS
    from anthropic.types import Model
    from openai.types.shared import chat_model

    ending = re.findall(r'"([\w.-]+)"', inspect.getsource(chat_model).partition("Deprecated")[2])
    listed = {*get_args(chat_model.ChatModel), *get_args(get_args(Model)[0])}
    # DeepSeek has no SDK of its own.
    return listed - {*ending, *DEPRECATED_MODELS} | {"deepseek-flash"}


def test_examples_name_models_that_are_not_retired():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*")]
    paths += ROOT.glob("src/**/*")
    found = {
        (name, path.name)
        for path in paths
        if path.is_file() and path.suffix != ".pyc"
        for line in path.read_text("utf-8", "replace").splitlines(keepends=True)
        if not re.search(r"re\.compile|re\.match|startswith", line)  # Rules about old models.
        for name in NAME.findall(line)
    }
    served = current()
    assert len(found) > 5 and "gpt-5-mini" not in served
    assert {(name, where) for name, where in found if name not in served} == set()
