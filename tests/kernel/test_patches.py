"""Patches and merges against a plain model, and the copies that users get of frozen values."""

import copy
import dataclasses
import heapq
import json
import pickle
import random
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import count
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
import yaml

from retinue import StateError
from retinue.kernel.journal.patches import MISSING, Clash, apply, diff, merge
from retinue.kernel.types import lending
from retinue.kernel.types.frozen import freeze, thaw
from retinue.kernel.types.jsonable import MAX_PARTS, as_text, check_size
from retinue.kernel.types.lending import lend
from retinue.kernel.types.typed import join_types, split_types

TYPED = [
    Decimal("1.10"),
    date(2030, 1, 2),
    datetime(2030, 1, 2, 3, 4, 5, 6),
    datetime(2030, 1, 2, tzinfo=UTC),
    datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=-3))),
    datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    time(9, 30),
    timedelta(days=-1, microseconds=1),
    UUID(int=7),
]
LOOKALIKES = [0, 1, 1.0, True, False, None, "", "1", "a", "ab", Decimal(1), Decimal("1.0")]


def through_json(value):
    return join_types(*json.loads(msgspec.json.encode(split_types(value))))


def any_value(rng, depth=3):
    kind = rng.random()
    if depth == 0 or kind < 0.3:
        return rng.choice(LOOKALIKES + TYPED)
    if kind < 0.65:
        size = rng.choice([0, 1, 3, 5, 20 if depth == 1 else 2])
        return [any_value(rng, depth - 1) for _ in range(size)]
    keys = rng.sample(["a", "b", "c", 2, 2.5, None, date(2030, 1, 2)], rng.randrange(5))
    return {key: any_value(rng, depth - 1) for key in keys}


def scramble(rng, value):
    """Change `value` in place in any way, or return another."""
    if not isinstance(value, list | dict) or rng.random() < 0.05:
        return any_value(rng, 2)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    kind, key = rng.randrange(6), rng.choice(keys) if keys else None
    if keys and kind < 2:
        value[key] = scramble(rng, value[key])
    elif keys and kind == 2:
        del value[key]
    elif isinstance(value, dict):
        moved = rng.choice([*keys, "d", 9])
        value[moved] = value.pop(moved, "new")
    elif kind == 3:
        rng.shuffle(value)
    else:
        value.insert(rng.choice([0, len(value), len(value) // 2]), any_value(rng, 1))
    return value


def parts_of(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + parts_of(item) for item in items)


@pytest.mark.parametrize("copied_whole", [0, 1000])
def test_a_patch_makes_exactly_the_value_that_was_written(copied_whole, monkeypatch):
    monkeypatch.setattr(lending, "COPIED_WHOLE", copied_whole)
    for seed in range(1500):
        plain = any_value(random.Random(seed))
        old, before = freeze(plain), repr(plain)
        new = lend(old)
        for turn in range(seed % 4):
            plain = scramble(random.Random(f"{seed} {turn}"), plain)
            new = scramble(random.Random(f"{seed} {turn}"), new)
        patch = diff(old, new)
        for result in apply(old, patch), apply(old, through_json(patch)):
            assert repr(result) == repr(plain), seed
            assert getattr(result, "parts", 0) == parts_of(plain), seed
        assert repr(old) == before, seed
        assert bool(patch) == (repr(plain) != before), seed


def document(fresh):
    """Every leaf is unique, so that what a writer did can be told from the value alone."""
    return {
        "text": f"{next(fresh)}.",
        "number": next(fresh),
        "todo": [{"id": next(fresh), "tags": [f"{next(fresh)}."]} for _ in range(4)],
        "by": {n: {"id": next(fresh), "note": f"{next(fresh)}."} for n in range(3)},
    }


def places(value, path=()):
    yield path, value
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def any_change(rng, base, fresh):
    path, value = rng.choice(list(places(base))[1:])
    kind = rng.choice(["set", "delete", "append", "append", "append"])
    if kind == "append" and isinstance(value, str | list):
        return kind, path, f"{next(fresh)}." if isinstance(value, str) else [next(fresh)]
    if kind == "append" and isinstance(value, dict):
        return "set", (*path, rng.choice("xy")), 0  # Equal values conflict too.
    return ("delete", path, None) if kind == "delete" else ("set", path, -next(fresh))


def carry_out(value, changes):
    value = copy.deepcopy(value)
    for kind, (*above, last), given in sorted(changes, key=lambda change: change[0] == "delete"):
        parent = value
        for key in above:
            parent = parent[key]
        if kind == "delete":
            del parent[last]
        else:
            parent[last] = parent[last] + given if kind == "append" else given
    return value


def disturbs(base, one, other):
    """The model: whether change `one` replaces, deletes or shifts the part that `other` changes."""
    (kind, path, _), (_, inner, _) = one, other
    if kind == "append":
        return False
    if kind == "delete" and isinstance(dict(places(base))[path[:-1]], list):
        depth = len(path) - 1
        return len(inner) > depth and inner[:depth] == path[:-1] and inner[depth] >= path[-1]
    return inner[: len(path)] == path


def test_a_merge_agrees_with_a_plain_model():
    outcomes = set()
    for seed in range(2000):
        rng, fresh = random.Random(seed), count(1)
        base = document(fresh)
        changes = [any_change(rng, base, fresh) for _ in range(rng.choice([2, 3, 4]))]
        versions = {n: freeze(carry_out(base, [change])) for n, change in enumerate(changes)}
        pairs = [(a, b) for a in changes for b in changes if a is not b]
        outcomes.add(conflict := any(disturbs(base, a, b) for a, b in pairs))
        if conflict:
            with pytest.raises(Clash):
                merge(freeze(base), versions)
        else:
            ordered = sorted(changes, key=lambda c: -len(c[1]) if c[0] == "delete" else 0)
            assert merge(freeze(base), versions) == carry_out(base, ordered), seed
    assert outcomes == {True, False}


A, B, C = ({"title": title, "done": False} for title in "abc")


@pytest.mark.parametrize(
    ("base", "one", "other", "merged"),
    [
        (MISSING, [1], [1], [1, 1]),
        (MISSING, {"a": 1}, {"b": [2]}, {"a": 1, "b": [2]}),
        (MISSING, "ann", "bob", Clash),
        ({}, {"tags": [1]}, {"tags": [2]}, {"tags": [1, 2]}),
        (0, 1, 1, Clash),
        (0, 0, 1, 1),
        ([A, B], [B, C], [A, B, A], [B, C, A]),
        ([A, B], [B, A], [A | {"done": True}, B], Clash),
        ([A, B], [C, A, B], [A, B | {"done": True}], Clash),
        ([A, B], [], [A, B, C], [C]),
        ([False, False], [True, False], [False, True, False], [True, True, False]),
    ],
)
def test_merges_that_the_model_leaves_out(base, one, other, merged):
    base, versions = base if base is MISSING else freeze(base), {0: freeze(one), 1: freeze(other)}
    if merged is Clash:
        with pytest.raises(Clash):
            merge(base, versions)
    else:
        assert merge(base, versions) == merged


@pytest.mark.parametrize(
    "change",
    [
        lambda items: items + [C],  # noqa: RUF005
        lambda items: [*items, C],
        lambda items: [C, *items],
        lambda items: [*items[1:], C],
        lambda items: [item for item in items if item["n"] != 700],
        lambda items: [item | {"done": True} if item["n"] == 700 else item for item in items],
        lambda items: (*items, C),
    ],
)
def test_a_patch_is_as_small_as_the_change_and_the_rest_is_shared(change):
    old = freeze([{"n": n, "done": False} for n in range(2000)])
    patch = diff(old, change(lend(old)))
    new = apply(old, patch)
    assert new == list(change(thaw(old)))
    assert len(json.dumps(patch)) < 120
    assert len({*map(id, new)} - {*map(id, old)}) <= 1


class Rows(pydantic.BaseModel):
    rows: list[dict[str, int]]


@pytest.mark.parametrize(
    "reach",
    [
        lambda v: v["rows"][0],
        lambda v: v.get("rows")[:2][0],
        lambda v: next(iter(v.setdefault("rows"))),
        lambda v: [*reversed({**v}["rows"])][-1],
        lambda v: next(iter(v.values())).copy()[0],
        lambda v: ([] + dict(v)["rows"])[0],
        lambda v: (v.copy()["rows"] * 2)[0],
        lambda v: min(copy.copy(v)["rows"], key=lambda row: row["n"]),
        lambda v: sorted(({} | v)["rows"], key=lambda row: row["n"])[0],
    ],
)
def test_a_change_to_a_large_value_is_seen_however_its_part_was_reached(reach):
    old = freeze({"rows": [{"n": n} for n in range(2000)]})
    lent = lend(old)
    reach(lent)["n"] = -1
    assert diff(old, lent) == [["edit", "rows", [["edit", 0, [["edit", "n", [["set", -1]]]]]]]]


def test_a_large_value_works_as_lists_and_dicts_do():
    plain = {"rows": [{"n": n} for n in range(2000)]}
    old = freeze(plain)
    assert json.loads(json.dumps(lend(old))) == Rows(**lend(old)).model_dump() == plain
    for clone in copy.deepcopy(lend(old)), pickle.loads(pickle.dumps(lend(old))):
        assert yaml.safe_dump(clone["rows"][:1]) == "- n: 0\n"
        assert (type(clone), type(clone["rows"]), clone) == (dict, list, plain)
    extended = alias = []
    extended += lend(old)["rows"]
    assert extended is alias
    assert yaml.safe_dump(lend(freeze({"a": [1]}))) == "a:\n- 1\n"


def test_a_part_that_compiled_code_took_out_cannot_change_what_is_kept():
    heap = lend(freeze([[n, "task"] for n in range(2000)]))
    with pytest.raises(StateError, match="read-only"):
        heapq.heappop(heap)[1] = "changed"


@pytest.mark.parametrize("value", TYPED, ids=repr)
def test_a_typed_value_comes_back_as_it_was_and_shows_as_text(value):
    nested = {"at": [value], value: {1: None, None: 1}}
    assert repr(through_json(freeze(nested))) == repr(nested)
    assert as_text(value) == msgspec.to_builtins(value) == json.loads(as_text(nested))["at"][0]


def test_data_that_looks_like_a_typed_value_stays_data():
    lookalike = list(split_types({1: Decimal(1)}))
    assert split_types(lookalike) == (lookalike, None)


@dataclasses.dataclass
class Pair:
    left: object
    right: object


@pytest.mark.parametrize("double", [lambda v: [v, v], lambda v: {1: v, 2: v}, lambda v: Pair(v, v)])
def test_shared_parts_count_each_time_that_they_appear(double):
    value = "x"
    for _ in range(60):
        value = double(value)
    with pytest.raises(StateError, match="more than 500,000 parts"):
        freeze(value)


def test_the_limit_on_parts_is_exact_and_holds_for_a_change_as_a_whole():
    check_size([0] * MAX_PARTS)
    with pytest.raises(StateError, match="parts"):
        check_size([[0] * MAX_PARTS])
    with pytest.raises(StateError, match="parts"):
        diff(freeze({}), dict.fromkeys(range(1000), freeze([0] * 1000)))
