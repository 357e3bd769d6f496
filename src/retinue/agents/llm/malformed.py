"""Replies that only look like answers: silence, and tool calls that were written as text."""

from __future__ import annotations

import re
from collections.abc import Collection

from retinue.agents.llm import prompts
from retinue.kernel import ModelError

MAX_RETRIES = 3  # How many malformed replies in a row are asked again.
ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input", "tool_input", "action_input")

_NAME = r"[A-Za-z_][\w.:-]{0,80}"
_TAG = (
    r"<[|｜]?(?:\w{1,20}:)?(?:tool|function)[_▁]?(?:calls?|use|code)(?:[_▁](?:begin|start))?[|｜]?>"  # noqa: RUF001
    r"|\[TOOL_CALLS\]|<\|python_(?:tag|start)\|>"
)
# A chat template's marker, followed by the start of a call. A marker alone is only a mention.
_MARKED_CALL = re.compile(
    rf"""
    (?:{_TAG}) \s*+ (?: \[? \s*+ \{{ \s*+ ["'\w]         # JSON: Hermes, Mistral, Llama
                      | \[? {_NAME} \n? [({{<\[]         # a name first: DeepSeek, GLM, Kimi
                      | <\w{{0,20}}name> )
    | ^ (?:{_TAG}) \s*+ \Z                               # the server took the rest
    | <function= {_NAME} >? \s*+ [{{<]                   # Llama, Qwen Coder
    | < \S{{0,20}}? invoke \s+ name= ["'] {_NAME} ["'] \s*+ (?: /> | > \s*+ < )
    | to=functions\. {_NAME} \s*+ (?: <\| | json | code | \{{ )   # Harmony
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_NAME_FIELD = rf"""["'](?:name|tool|tool_name|function|action)["']\s*+:\s*+["']({_NAME})["']\s*+"""
_ARGUMENTS_FIELD = rf"""["'](?:{"|".join(ARGUMENT_KEYS)})["']\s*+:"""
_ID_FIELD = r'"(?:id|type)"\s*+:\s*+"[\w-]{0,80}"\s*+,\s*+'
# Shapes that an answer may have too, so a match counts only if its group names a tool on offer.
_BARE_CALLS = (
    re.compile(rf"{_NAME_FIELD},\s*+(?:{_ID_FIELD})?{_ARGUMENTS_FIELD}"),
    re.compile(rf"\A(?>.*?{_ARGUMENTS_FIELD}).*,\s*+{_NAME_FIELD}\}}", re.DOTALL),
    re.compile(rf"\A(?:```\w*+)?\s*+\{{\s*+{_NAME_FIELD}\}}\s*+(?:```)?\Z"),
    re.compile(rf"\A\[?({_NAME})\(.*\)\]?\Z"),
    re.compile(rf"```tool_(?:code|call)\s++(?:print\()?({_NAME})\("),
    re.compile(rf"^<function=({_NAME})>", re.MULTILINE),
    re.compile(rf"^<({_NAME})>\s*+<", re.MULTILINE),
    re.compile(rf"^Action: *({_NAME})\s++Action Input:", re.MULTILINE),
)
_MAY_BE_CALL = re.compile(r"[<\[{(=]|Action:")  # Each of those shapes has one of these.
_FENCED = re.compile(r"```.*?```", re.DOTALL)
_INLINE_CODE = re.compile(r"(?<!`)`[^`\n]++`(?!`)")


def has_written_call(text: str, tools: Collection[str]) -> bool:
    """Whether `text` holds a tool call, as when a server fails to parse its model's format.

    What is quoted in inline code is no call, and a code block is one only if it names a tool.
    """
    if not (tools and _MAY_BE_CALL.search(text)):
        return False
    text = _INLINE_CODE.sub(" ", text).strip() or text.strip().strip("`")
    if _MARKED_CALL.search(_FENCED.sub(" ", text)):
        return True
    named = [match[1] for pattern in _BARE_CALLS for match in pattern.finditer(text)]
    for block in _FENCED.findall(text):
        if marked := _MARKED_CALL.search(block):
            named += re.findall(r"[\w-]+", block[marked.start() :])
    return any(name.rpartition(".")[2] in tools for name in named)


def feedback_on(text: str, tools: Collection[str], needs_call: bool = False) -> str:
    """What a model is told after a malformed reply that has no calls."""
    if not text.strip():
        return prompts.EMPTY_REPLY
    if has_written_call(text, tools):
        return prompts.WRITTEN_CALL
    return prompts.NO_CALL if needs_call else f"{prompts.BAD_REPLY} {text[:500]}".strip()


def gave_up(fault: str) -> ModelError:
    return ModelError(
        f"The model gave {MAX_RETRIES + 1} malformed replies in a row. It may be too small for "
        f"these tools or this schema: try another model, or simplify them. Its last fault: {fault}"
    )
