"""The pauses between tries."""

import random
from collections.abc import Iterator


def backoff(first: float, longest: float) -> Iterator[float]:
    """Seconds to wait, without end: doubling from `first` to `longest`.

    Each is shortened at random, by up to half, so that callers who failed together spread out.
    """
    while True:
        yield min(first, longest) * random.uniform(0.5, 1)
        first = min(2 * first, longest)
