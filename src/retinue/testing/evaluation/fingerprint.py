"""A digest of agents, models and functions, by which stored results are known to be theirs."""

from __future__ import annotations

import dis
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cache, cached_property, partial
from numbers import Number
from pathlib import Path, PurePath
from string import Template
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from uuid import UUID

from msgspec import Struct, structs

from retinue.kernel import BaseTool, digest

RETINUE = str(Path(__file__).parents[2])
LIBRARIES = (RETINUE, "<frozen", sysconfig.get_path("stdlib"))
LITERALS = (str, bytes, Number, type(None), date, time, timedelta, UUID, range, Enum, PurePath)
STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"}
MUTATORS = {"append", "extend", "add", "update", "setdefault", "pop", "popleft", "clear", "remove"}


def fingerprint(*values: Any) -> str:
    """Covers settings, the user's own code, and the data that the code reads from variables.

    What the code changes as it runs, such as a counter or a list of calls, is left out.
    """
    chosen = {k: v for k, v in os.environ.items() if k == "RETINUE_MODEL" or k.endswith("BASE_URL")}
    return _digest([chosen, *values], {})


def _digest(value: Any, seen: dict[int, tuple[int, Any]]) -> str:
    if isinstance(value, LITERALS):
        return ascii(value)
    if isinstance(value, set | frozenset):  # A set's own order differs between processes.
        return digest(sorted(_digest(item, seen.copy()) for item in value), 12)
    if not isinstance(value, tuple):
        if id(value) in seen:
            return f"#{seen[id(value)][0]}"
        seen[id(value)] = len(seen), value  # The value is kept, so that its id is not used again.
    return digest([type(value).__qualname__, *(_digest(p, seen) for p in _parts(value))], 12)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, FunctionType):
        yield from _of_function(value)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, SimpleNamespace | Template):
        yield vars(value)
    elif isinstance(value, re.Pattern):
        yield from (value.pattern, value.flags)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, type):
        yield value.__qualname__
        for kind in filter(_is_users, value.__mro__):
            yield [member for name, member in vars(kind).items() if not name.startswith("__")]
            yield [vars(kind).get(name) for name in ("__init__", "__call__")]
    elif isinstance(value, Struct):
        yield from structs.astuple(value)
    elif _is_users(type(value)) or type(value).__module__.startswith("retinue."):
        yield from _of_instance(value)
    else:
        names = "__wrapped__", "__qualname__", "model_name"  # The last is a pydantic-ai model's.
        yield from (getattr(value, name, None) for name in names)


def _of_function(fn: FunctionType) -> Iterator[Any]:
    code, changed = fn.__code__, {n for names in _changes(fn.__code__) for n in names}
    yield from (fn.__qualname__, code)
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield None if name in changed else cell.cell_contents
    if _is_library(code.co_filename):
        return
    yield from (fn.__defaults__, fn.__kwdefaults__)
    names = sorted({name for inner in _codes(code) for name in inner.co_names} - changed)
    for found in (fn.__globals__[name] for name in names if name in fn.__globals__):
        if isinstance(found, ModuleType) and _is_users(found):
            found = {name: vars(found)[name] for name in names if name in vars(found)}
        yield found


def _of_instance(value: Any) -> Iterator[Any]:
    kind = type(value)
    members = [(name, member) for base in kind.__mro__ for name, member in vars(base).items()]
    methods = [m for name, m in members if isinstance(m, FunctionType) and name != "__init__"]
    changes = [names for m in methods for names in _changes(m.__code__) if "self" in names]
    changed = {name for names in changes for name in names}
    cached = {name for name, member in members if isinstance(member, cached_property)}
    yield from (kind, value.spec if isinstance(value, BaseTool) else None)
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    own = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    for name, part in sorted(own.items()):
        # A public text or object that a method sets is a setting, and no count of what has run.
        is_tally = name.startswith("_") or isinstance(part, int | list | dict | set)
        if not (name in cached or (name in changed and is_tally)):
            yield name, part


def _is_users(thing: type | ModuleType) -> bool:
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    return not _is_library(vars(module).get("__file__") or RETINUE)


def _is_library(file: str) -> bool:
    return file.startswith(LIBRARIES) or "site-packages" in file or "dist-packages" in file


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@cache
def _changes(code: CodeType) -> list[set[str]]:
    """The names in each expression that `code` changes, such as {"self", "calls"}."""
    starts: dict[object, set[str]] = {}
    changing = set()
    for step in (step for inner in _codes(code) for step in dis.get_instructions(inner)):
        # Every link of `self.calls.append` has the position at which the expression starts.
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        is_name = isinstance(step.argval, str) and step.opname != "LOAD_CONST"
        for name in [step.argval] if is_name else step.argval if "FAST" in step.opname else ():
            starts.setdefault(start, set()).add(name)
        if step.opname in STORES or (is_name and step.argval in MUTATORS):
            changing.add(start)
    return [starts.get(start, set()) for start in changing]
