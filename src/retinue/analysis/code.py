"""What can be told about a user's code without running it.

The reader goes by bytecode, which a lambda or a notebook's function has even with no source.
"""

from __future__ import annotations

import dis
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from retinue.kernel import BaseAgent

STANDARD = os.path.join(os.path.dirname(os.__file__), "")
MAX_OBJECTS = 2000  # The most objects that are followed from one agent's code.


@dataclass
class Code:
    """What some code mentions, together with the user's functions and values that it refers to."""

    texts: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # Variables and attributes.
    agents: list[BaseAgent] = field(default_factory=list)
    computes_keys: bool = False  # Whether the code may store under a key that it does not spell.

    def mentions(self, *words: str) -> bool:
        return not (self.names.isdisjoint(words) and self.texts.isdisjoint(words))


def read_code(things: Iterable[object]) -> Code:
    """Read `things`: functions, classes, their instances, and collections of these."""
    code, waiting = Code(), deque(things)
    seen: dict[int, object] = {}
    own = set(map(_package, waiting))
    while waiting and len(seen) < MAX_OBJECTS:
        thing = waiting.popleft()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        # Not isinstance, which would wake a lazy proxy.
        if issubclass(type(thing), str):
            code.texts.add(str.__str__(thing))
        elif issubclass(type(thing), BaseAgent):
            code.agents.append(thing)  # type: ignore[arg-type]
        elif (package := _package(thing)) not in own and "-packages" in _file(package):
            continue  # An installed library spells many words, and knows none of the user's keys.
        elif type(thing) is FunctionType:
            waiting += _read_function(thing, code)
        else:
            waiting += islice(_parts(thing), MAX_OBJECTS)
    code.computes_keys |= bool(waiting)
    return code


def is_users(thing: object) -> bool:
    """Whether a function or class comes from neither Retinue nor the standard library."""
    package = _package(thing)
    # A user's file may be named as a standard module is, such as queue.py.
    standard = package in sys.stdlib_module_names and _file(package).startswith(STANDARD)
    return package != "retinue" and not standard


def _package(thing: Any) -> str:
    while type(thing) in (partial, MethodType):
        thing = thing.func if type(thing) is partial else thing.__func__
    defined = thing if issubclass(type(thing), FunctionType | type) else type(thing)
    return str(defined.__module__).partition(".")[0]


def _file(package: str) -> str:
    """Where a package was loaded from. A built-in one counts as in the standard library."""
    return getattr(sys.modules.get(package), "__file__", None) or STANDARD


def _read_function(fn: FunctionType, code: Code) -> Iterator[object]:
    yield vars(fn).get("__wrapped__")
    if not is_users(fn):
        return
    names: dict[str, None] = {}
    blocks = [fn.__code__]
    for block in blocks:
        blocks += [inner for inner in block.co_consts if isinstance(inner, CodeType)]
        names |= dict.fromkeys(block.co_names)
        code.names.update(block.co_names, block.co_varnames)
        code.computes_keys |= _computes_keys(block)
        yield from block.co_consts
    yield from (fn.__defaults__, fn.__kwdefaults__)
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The cell's variable has no value yet.
            yield cell.cell_contents
    for name in names:
        value = fn.__globals__.get(name)
        if type(value) is ModuleType:
            yield from (vars(value).get(attribute) for attribute in names)
        else:
            yield value


def _computes_keys(block: CodeType) -> bool:
    return "update" in block.co_names or any(
        this.opname == "MAP_ADD" or (this.opname == "STORE_SUBSCR" and last.opname != "LOAD_CONST")
        for last, this in pairwise(dis.get_instructions(block))
    )


def _parts(thing: Any) -> Iterable[object]:
    kind = type(thing)
    if kind in (list, tuple, set, frozenset):
        return list(islice(thing, MAX_OBJECTS))
    if kind is dict:
        return [part for pair in islice(thing.items(), MAX_OBJECTS) for part in pair]
    if kind is partial:
        return thing.func, thing.args, thing.keywords
    if kind is MethodType:
        return thing.__func__, thing.__self__
    if kind in (staticmethod, classmethod):
        return [thing.__func__]
    if issubclass(kind, type):
        return [*vars(thing).values(), *thing.__bases__] if is_users(thing) else ()
    if is_users(kind):
        with suppress(AttributeError):
            return kind, *object.__getattribute__(thing, "__dict__").values()
        return [kind]
    return ()
