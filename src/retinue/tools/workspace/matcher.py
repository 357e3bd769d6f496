"""A script that matches one regular expression against blocks of lines.

A match cannot be interrupted and holds the interpreter's lock, so a pattern that runs away would
stop every agent. In a process of its own it stops only itself. This imports nothing of Retinue's,
so as to start fast.

`re` is ten times slower than a search for plain bytes. So the script first derives needles, of
which every match holds one, and is then sent only the lines that have a needle.
"""

import faulthandler
import marshal
import math
import re
import sys
from collections.abc import Iterator
from re import _compiler, _parser  # type: ignore[attr-defined]

SECONDS = 2  # For one block.
MEMORY = 256 * 2**20
ASCII = "".join(map(chr, range(128))).replace("\n", "")
BEYOND_ASCII = b"\x80"  # What a table makes of each byte of any other character.
MAX_RUN = 200  # Characters of a repeat that go into a needle.
REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT)
CLASSES = (_parser.LITERAL, _parser.NOT_LITERAL, _parser.IN, _parser.ANY)
# Costs, in searches of the whole text for one needle: of a hit at every byte, and of no needles.
HIT_COST, PLAIN_COST = 2000, 40
MAX_PLANS = 4

Run = list[bytes]  # For each of some neighbouring places in a match, the bytes that may be there.
Plan = tuple[bytes | None, list[bytes]]  # A table to translate a text by, and needles to find.


def main() -> None:
    """Answer the pattern with its fault or plans, then each block with its matches' places."""
    if sys.platform == "linux":
        import resource

        if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] <= MEMORY:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try:
        pattern = re.compile(*_receive())
        plans = _plans(_parser.parse(pattern.pattern, pattern.flags))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        _send(str(error))
        return
    _send(plans)
    search = pattern.search
    while True:
        lines = enumerate(_receive()[0].split("\n"))
        _send([(number, found.start()) for number, line in lines if (found := search(line))])


def _plans(parts: _parser.SubPattern) -> list[Plan]:
    """The cheapest plans. Any one of them finds every line that matches."""
    # A wide class such as \w blurs the letters beside it, so narrower ones are tried alone too.
    choices = sorted((c for widest in (2, 32, 128) for c in _choices(parts, widest)), key=_cost)
    limit = min(_cost(choices[0]) + 0.5, PLAIN_COST)
    plans = [_needles(runs) for runs in choices if _cost(runs) < limit]
    return [plan for number, plan in enumerate(plans) if plan not in plans[:number]][:MAX_PLANS]


def _needles(runs: list[Run]) -> Plan:
    """A table that gives all the bytes of a class one value, and `runs` as they read through it.

    So `\\d{3}` is found as b"000", many times faster than `re` finds it. A class may hold
    characters beyond ASCII as well, so each line that has one is a candidate too.
    """
    classes = sorted({place for run in runs for place in run if len(place) > 1})
    if not classes:
        return None, [b"".join(run) for run in runs]
    table = bytes(range(128)) + BEYOND_ASCII * 128
    for members in classes:
        values = members.translate(table)
        table = table.translate(bytes.maketrans(values, values[:1] * len(values)))
    needles = [bytes(table[place[0]] for place in run) for run in runs]
    return table, [*needles, BEYOND_ASCII]


def _cost(runs: list[Run]) -> float:
    table, needles = _needles(runs)
    share = [0.0] * 256  # Of the bytes in ordinary text, roughly.
    for byte, value in enumerate((table or bytes(range(256)))[:128]):
        share[value] += 0.2 if byte == 32 else 0.02 if chr(byte).islower() else 0.003
    hits = sum(math.prod(share[byte] for byte in needle) for needle in needles)
    return len(needles) + HIT_COST * hits


def _best(parts: _parser.SubPattern, widest: int) -> list[Run]:
    return min(_choices(parts, widest), key=_cost)


def _choices(parts: _parser.SubPattern, widest: int) -> Iterator[list[Run]]:
    """Lists of runs. Every match of `parts` holds one of the runs of each list."""
    run: Run = []
    for kind, value in parts:
        least, most, inner = value if kind in REPEATS else (1, 1, [(kind, value)])
        if len(inner) == 1 and (places := _places(inner[0], parts.state, widest)):
            run += (repeated := places * min(least, MAX_RUN))
            if least != most or least > MAX_RUN:
                yield [run]
                run = repeated
            continue
        yield [[*run, b"\n"] if value is _parser.AT_END else run]
        run = []
        if kind in REPEATS and least:
            yield _best(inner, widest)
        elif kind is _parser.BRANCH and len(value[1]) < PLAIN_COST:
            yield [each for branch in value[1] for each in _best(branch, widest)]
        elif kind is _parser.SUBPATTERN and not (value[1] or value[2]):  # It changes no flag.
            yield _best(value[3], widest)
    yield [run]


def _places(part: tuple[object, int], state: _parser.State, widest: int) -> Run:
    """`part` as a run, if it is one character, or one of at most `widest` in ASCII."""
    kind, value = part
    letter = chr(value) if kind is _parser.LITERAL else "\n"
    is_exact = not state.flags & re.IGNORECASE or letter.lower() == letter.upper()
    if is_exact and letter.isprintable():
        return [bytes([byte]) for byte in letter.encode()]
    if kind not in CLASSES:
        return []
    pattern = _compiler.compile(_parser.SubPattern(state, [part]))
    members = "".join(found[0] for found in pattern.finditer(ASCII))
    return [members.encode()] if 1 < len(members) <= widest else []


def _receive() -> tuple[str, int]:
    try:
        request: tuple[str, int] = marshal.load(sys.stdin.buffer)
    except EOFError:
        sys.exit()
    faulthandler.dump_traceback_later(SECONDS, exit=True)  # This timer works without the GIL.
    return request


def _send(answer: str | list[Plan] | list[tuple[int, int]]) -> None:
    faulthandler.cancel_dump_traceback_later()
    sys.stdout.buffer.write(marshal.dumps(answer))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
