"""A result reaches the model whole, or as an error."""

import array
import asyncio
import collections
import dataclasses
import datetime as dt
import enum
import fractions
import itertools
import json
import pathlib
import sqlite3
import threading
import types
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
import pytest

from retinue import BaseFilter, FunctionTool, Media, Runner
from retinue.testing import call
from tests.support.parts import llm, run

PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)
IMAGE = Media.from_bytes(PNG, "chart.png")
Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", {"RED": "red"})


@dataclasses.dataclass
class Box:
    content: Any


class Crate(pydantic.BaseModel):
    content: Any


class Parcel(msgspec.Struct, tag=True, rename="upper"):
    content: Any


class Named:
    def __str__(self):
        return "a kettle"


class Shown:
    def __repr__(self):
        return "Shown(...)"


async def answer(fn, **options):
    """The message that the model reads after it calls `fn`."""
    agent = llm("a", call("get"), "Done", tools=[FunctionTool(fn, name="get", **options)])
    await run(agent)
    return agent.model.requests[-1].messages[-1]


async def data(value):
    message = await answer(lambda: [value], max_result=None)
    assert not message.is_error, message.text
    return json.loads(message.text)[0]


async def letters():
    yield "a"
    yield (n for n in (1, 2))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (map(str, [1, 2]), ["1", "2"]),
        ({"a": 1}.items(), [["a", 1]]),
        ({"b": 1, "a": 2}.keys(), ["b", "a"]),
        (collections.deque([range(2)]), [[0, 1]]),
        ({"deep": Box(iter([Box(iter("a"))]))}, {"deep": {"content": [{"content": ["a"]}]}}),
        (Crate(content=Crate(content=iter([1]))), {"content": {"content": [1]}}),
        (Crate(content=Named()), {"content": "a kettle"}),
        (Parcel({3, 10, "a"}), {"type": "Parcel", "CONTENT": [3, 10, "a"]}),
        (Point(1, 2), {"x": 1, "y": 2}),
        (types.MappingProxyType({"a": types.SimpleNamespace(b=1)}), {"a": {"b": 1}}),
        (
            {("a", 1): 1, dt.date(2030, 1, 2): 2, Colour.RED: 3, None: 4, 1.5: 5},
            {'["a", 1]': 1, "2030-01-02": 2, "red": 3, "null": 4, "1.5": 5},
        ),
        ({1: "a", "1": "b"}, [["1", "a"], ["1", "b"]]),
        ([b"caf\xc3\xa9", b"\xff\0"], ["café", {"base64": "/wA="}]),
        (KeyError("card"), "KeyError: 'card'"),
        ([Decimal("1.10"), fractions.Fraction(1, 3), 2j], ["1.10", "1/3", "2j"]),
        ([Named(), pathlib.PurePosixPath("a/b")], ["a kettle", "a/b"]),
        ([array.array("i", [1]), float("-inf")], [[1], "-inf"]),
    ],
)
async def test_data_and_labels_are_kept(value, expected):
    assert await data(value) == expected


async def test_generator_functions_are_tools_and_async_iterators_may_nest():
    def count():
        yield from range(2)

    assert (await answer(count)).text == "[0, 1]"
    assert (await answer(letters)).text == '["a", [1, 2]]'
    assert await data({"more": letters()}) == {"more": ["a", [1, 2]]}


@pytest.mark.parametrize("factory", [None, sqlite3.Row])
@pytest.mark.parametrize(
    ("columns", "row"),
    [("1 as id, 'a' as name", {"id": 1, "name": "a"}), ("1 id, 2 id", [["id", 1], ["id", 2]])],
)
async def test_a_cursor_is_read_in_the_thread_that_made_it(factory, columns, row):
    def query():
        db = sqlite3.connect(":memory:")
        db.row_factory = factory
        yield db.execute(f"select {columns}")
        db.close()

    assert json.loads((await answer(lambda: {"sets": query()})).text) == {"sets": [[row]]}


async def test_sqlalchemy_rows_keep_their_labels():
    sa = pytest.importorskip("sqlalchemy")
    from sqlalchemy.orm import Session

    def query():
        with Session(engine := sa.create_engine("sqlite://")) as db:
            one = sa.literal(1).label("n")
            yield db.execute(sa.select(one))
            yield db.execute(sa.select(one)).all()
            yield db.execute(sa.select(one)).mappings()
            yield db.query(one)
        engine.dispose()

    assert json.loads((await answer(query)).text) == [[{"n": 1}]] * 4


async def test_tables_and_series_keep_their_index_and_every_row():
    pd = pytest.importorskip("pandas")
    day = pd.to_datetime(["2030-01-02", None])
    table = pd.DataFrame({"shop": ["a", "b"], "n": [2**60 + 1, 2], "x": [0.5, None], "day": day})

    assert await data(table) == {
        "columns": ["shop", "n", "x", "day"],
        "rows": [["a", 2**60 + 1, 0.5, "2030-01-02T00:00:00"], ["b", 2, None, None]],
    }
    assert await data(table[1:].groupby(["shop", "n"]).size()) == {
        "columns": ["shop", "n", "value"],
        "rows": [["b", 2, 1]],
    }
    assert await data(table.n[1:]) == {"columns": ["index", "n"], "rows": [[1, 2]]}
    assert await data(table[:0]) == {"columns": ["shop", "n", "x", "day"], "rows": []}
    assert await data([pd.NA, pd.NaT, table.columns[:1], day]) == [
        *(None, None, ["shop"]),
        ["2030-01-02T00:00:00", None],
    ]
    wide = table.pivot_table(index="shop", columns="n", values=["x"])
    assert (await data(wide))["columns"] == ["shop", ["x", 2**60 + 1]]
    assert (await data(pd.Series(range(5000))))["rows"] == [[n] for n in range(5000)]


async def test_arrays_are_whole():
    np = pytest.importorskip("numpy")
    assert await data(np.arange(2000).reshape(2, -1)) == [[*range(1000)], [*range(1000, 2000)]]
    assert await data({np.int64(1): [np.float64(0.5), np.bool_(True), np.str_("a")]}) == {
        "1": [0.5, True, "a"]
    }
    assert await data(np.array(["2030-01-02"], "M8[ns]")) == ["2030-01-02T00:00:00.000000000"]
    assert await data(np.array([(1, 0.5)], [("n", "i4"), ("x", "f8")])) == [{"n": 1, "x": 0.5}]


class Photo(pydantic.BaseModel, arbitrary_types_allowed=True):
    pages: list[Media]


@pytest.mark.parametrize(
    "value",
    [
        {"a": [IMAGE]},
        Box(IMAGE),
        Crate(content=IMAGE),
        Photo(pages=[IMAGE]),
        Parcel(IMAGE),
        {IMAGE},
        Point(IMAGE, 1),
        iter([IMAGE]),
        {"raw": PNG},
    ],
)
async def test_media_is_found_in_any_container(value):
    message = await answer(lambda: value)
    assert [media.data for media in message.media] == [IMAGE.data]
    assert "Attached: " in message.text and IMAGE.data not in message.text


@pytest.mark.parametrize("value", [object(), [Shown()], {"a": len}, iter([Box(Shown)])])
async def test_what_has_only_a_repr_is_an_error_that_says_the_tool_ran(value):
    message = await answer(lambda: value)
    assert message.is_error and "get ran, but" in message.text
    assert " at 0x" not in message.text and "Shown(" not in message.text


async def test_a_result_that_contains_itself_is_an_error():
    loop = []
    loop += [loop, loop]
    assert "contains itself" in (await answer(lambda: loop)).text


async def test_an_endless_result_is_an_error_and_its_generator_is_closed():
    closed = []

    def pages():
        try:
            yield from itertools.repeat("x" * 2**20)
        finally:
            closed.append(threading.current_thread() is not threading.main_thread())

    async def ticks():
        try:
            while True:
                yield 1
        finally:
            closed.append(True)

    for fn in pages, ticks, lambda: Crate(content=itertools.count()), lambda: range(10**15):
        message = await answer(fn)
        assert message.is_error and "get ran, but" in message.text and "100,000" in message.text
    assert closed == [True, True]
    assert len(await data(iter(range(100_000)))) == 100_000


async def test_a_generator_that_fails_half_way_gives_its_error_and_no_part():
    def rows():
        yield "first"
        raise OSError("gone")

    message = await answer(rows)
    assert message.is_error and "OSError: gone" in message.text and "first" not in message.text


async def test_consuming_counts_toward_the_timeout_and_stops_with_it():
    go_on, closed = threading.Event(), threading.Event()

    def ship():
        try:
            go_on.wait(10)
            yield 1
            raise AssertionError("It was read on after its timeout.")
        except GeneratorExit:
            closed.set()

    result = await Runner(llm("a", call("ship"), tools=[FunctionTool(ship, timeout=0.05)])).run(
        "Go"
    )
    go_on.set()
    assert [item.kind for item in result.pending] == ["in_doubt"]
    assert await asyncio.to_thread(closed.wait, 10)


async def test_a_filter_gets_the_tools_own_object():
    class Unpack(BaseFilter):
        async def tool(self, ctx, request, call_next):
            return repr((await call_next(request)).content)

    assert (await answer(lambda: Box(Shown()), filters=[Unpack()])).text == "Shown(...)"
