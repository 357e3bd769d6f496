"""Conversations in Chat Completions form: read from a file, or made up.

A file has a JSON object on each line, whose "messages" are one conversation. The peers' virtual
environments import this module, so it uses only the standard library.
"""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

PROSE = " ".join(" ".join(topics.values()).split())  # Real English that every Python carries.
TOOLS = ["find_customer", "find_order", "find_stock", "change_order", "refund_order"]


def read(path):
    data = Path(path).read_bytes()
    lines = data.decode(json.detect_encoding(data)).split("\n")
    found = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            found.append(json.loads(line)["messages"])
            roles = {message["role"] for message in found[-1]}
        except (ValueError, KeyError, TypeError):
            raise SystemExit(f'{path}:{number} is not {{"messages": [...]}} in JSON.') from None
        if not roles >= {"user", "assistant"}:
            raise SystemExit(f"{path}:{number} lacks a user's message or a reply. Remove it.")
    if not found:
        raise SystemExit(f"{path} has no conversation.")
    return found


def make_up(count):
    """The same ones each time: about six turns, and about one tool call in a turn."""
    rng = random.Random(0)

    def prose(usual):
        start = rng.randrange(len(PROSE) - 2 * usual)
        return PROSE[start : start + rng.randint(usual // 2, usual * 3 // 2)].strip()

    def turn():
        yield {"role": "user", "content": prose(120)}
        for _ in range(rng.randint(0, 2)):
            arguments = json.dumps({"number": rng.randrange(10**6), "note": prose(40)})
            function = {"name": rng.choice(TOOLS), "arguments": arguments}
            call = {"id": f"call_{rng.getrandbits(64):x}", "type": "function", "function": function}
            yield {"role": "assistant", "content": None, "tool_calls": [call]}
            yield {"role": "tool", "tool_call_id": call["id"], "content": prose(600)}
        yield {"role": "assistant", "content": prose(350)}

    system = {"role": "system", "content": PROSE[:6000].strip()}
    return [
        [system, *(message for _ in range(rng.randint(3, 9)) for message in turn())]
        for _ in range(count)
    ]


def text_of(message):
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)
