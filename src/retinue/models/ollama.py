"""Ollama answers a prompt that is too long after silently dropping part of it.

The only sign is its count of the prompt's tokens, which is compared here with a lower bound.
"""

from __future__ import annotations

import re

from retinue.kernel import ContextOverflow, ModelRequest, Usage
from retinue.models.failure import AttemptFailed

# Tokenizers cut text into pieces like these, and then spend a token or more on each. Spaces count
# for nothing, since one token may stand for a long run of them. Compiling is left to first
# use, as it would slow every import.
_TOKEN = r"""(?x)
        \W?[\u3040-\u9fff]{1,4}                         # a few Chinese or Japanese characters
      | [\W_]?[^\W\d_][A-Za-z'\x80-\U0010ffff]{0,15}    # a word, with the space or mark before it
      | \d{1,3}
      | [ ]?(?:[^\w\s]|_)+                              # a run of punctuation
"""
MARGIN = 0.9
# Half of Ollama's smallest default context. A shorter prompt is taken to fit.
LEAST_TOKENS = 1024


def check_read_whole(request: ModelRequest, usage: Usage) -> None:
    read = usage.input_tokens
    if usage.cached_tokens > read:  # The server has left the cached part out of its count.
        read += usage.cached_tokens
    # Some chat templates leave out the calls of a message that has text.
    texts = [m.text or " ".join(str(c.arguments) for c in m.tool_calls) for m in request.messages]
    sent = sum(len(re.findall(_TOKEN, text)) for text in (request.instruction, *texts))
    if sent > LEAST_TOKENS and 0 < read < MARGIN * sent:
        raise AttemptFailed(
            f"read only {read} tokens of a prompt that has about {sent} or more",
            fix="Ollama drops what does not fit: raise OLLAMA_CONTEXT_LENGTH on the server.",
            kind=ContextOverflow,
            status=400,
            usage=usage,
        )
