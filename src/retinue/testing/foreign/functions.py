"""Recording and replaying a crew's own functions, however its framework has wrapped them."""

from __future__ import annotations

import gc
import importlib
import inspect
import os
import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import reduce
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_type_hints

from retinue.kernel import StateError, UsageError, choices, to_jsonable
from retinue.testing.foreign.crew import ForeignCrew
from retinue.testing.foreign.endpoint import portal
from retinue.testing.system import watch

# The new code of a function. It has as many free variables as the old, which Python demands.
FORWARDER = """
def outer({cells}):
    {async_}def forward(*args, **kwargs):
        return {await_}"target".call(args, kwargs)
        ({cells})
"""

_running: ContextVar[bool] = ContextVar("running", default=False)


def load(spec: str, what: str = "orchestrator") -> Any:
    """What "module:name" stands for. `what` names it in an error."""
    module, path = _module(spec, what), spec.rpartition(":")[2]
    try:
        return reduce(getattr, path.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if callable(value)]
        raise UsageError(f"There is no {what} {spec!r}. {choices(path, names)}") from None


def tool_name(spec: str) -> str:
    return spec.rpartition(":")[2].rpartition(".")[2]


def intercept(spec: str) -> str:
    """Have each test that names the function `spec` answer for it. Returns its name as a tool.

    The function's code is replaced, and not the module's variable, because crews hold on to it
    through imports and decorators that ran long before. Outside those tests it runs as ever.
    """
    found = load(spec, "tool")
    fn = getattr(found, "__func__", found)
    if not inspect.isfunction(fn):  # A decorator has made an object of it, and keeps it somewhere.
        namespace, path = vars(_module(spec, "tool")), spec.rpartition(":")[2]
        functions = (one for one in gc.get_objects() if type(one) is FunctionType)
        fn = next(
            (f for f in functions if f.__globals__ is namespace and f.__qualname__ == path), fn
        )
    if (
        not inspect.isfunction(fn)
        or inspect.isgeneratorfunction(fn)
        or inspect.isasyncgenfunction(fn)
    ):
        raise UsageError(
            f"The tool {spec!r} cannot be recorded. Name a function that is written in Python and "
            "returns its result, in the module that defines it."
        )
    target = next((one for one in fn.__code__.co_consts if isinstance(one, Forwarded)), None)
    (target or Forwarded(fn)).names.add(name := tool_name(spec))
    return name


class Forwarded:
    """Takes the calls of `fn`, and keeps a copy of it as the `original`."""

    def __init__(self, fn: FunctionType) -> None:
        code = fn.__code__
        self.original = FunctionType(
            code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
        )
        self.original.__kwdefaults__ = fn.__kwdefaults__
        self.fn, self.signature = fn, inspect.signature(fn)
        self.names: set[str] = set()
        self.is_async = inspect.iscoroutinefunction(fn)
        vars(fn)["__signature__"] = self.signature
        fn.__code__ = self._forwarder(code)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watcher = None if _running.get() else watch.current()
        crew: ForeignCrew | None = watcher.foreign if watcher else None
        name = min(self.names.intersection(crew.functions), default=None) if crew else None
        if not (crew and name):
            return self.original(*args, **kwargs)
        arguments = self._arguments(args, kwargs, crew.parameters.get(name, ()))

        def run(**_: Any) -> Any:
            return self.original(*args, **kwargs)

        async def run_async(**_: Any) -> Any:
            return await self.original(*args, **kwargs)

        async def answer() -> Any:
            token = _running.set(True)  # What a live function calls is part of its own effect.
            try:
                result = await crew.call(name, arguments, run_async if self.is_async else run)
            finally:
                _running.reset(token)
            return self._typed(result)

        return answer() if self.is_async else portal.call(answer)

    def _arguments(self, args: Any, kwargs: Any, offered: Any) -> dict[str, Any]:
        """Those that are data. A framework's context object differs from run to run."""
        arguments = {}
        for name, value in self.signature.bind(*args, **kwargs).arguments.items():
            is_open = self.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            for key, item in value.items() if is_open else [(name, value)]:
                is_plain = isinstance(item, str | int | float | None) or not offered
                if key in offered or (is_plain and key not in ("self", "cls")):
                    with suppress(StateError):
                        arguments[key] = to_jsonable(item)
        return arguments

    def _typed(self, result: Any) -> Any:
        """A stored result as the type that the function declares, where it can be made one."""
        from pydantic import TypeAdapter

        with suppress(Exception):
            return TypeAdapter(get_type_hints(self.fn)["return"]).validate_python(result)
        return result

    def _forwarder(self, old: CodeType) -> CodeType:
        source = FORWARDER.format(
            cells="".join(f"cell{number}," for number in range(len(old.co_freevars))),
            async_="async " * self.is_async,
            await_="await " * self.is_async,
        )
        new = compile(source, old.co_filename, "exec")
        for _ in "outer", "forward":
            new = next(one for one in new.co_consts if isinstance(one, CodeType))
        return new.replace(
            co_consts=tuple(self if one == "target" else one for one in new.co_consts),
            co_name=old.co_name,
            co_firstlineno=old.co_firstlineno,
        )


def _module(spec: str, what: str) -> ModuleType:
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise UsageError(f"{spec!r} names no {what}. Write it as module:name.")
    folder = os.getcwd()
    if source.endswith(".py"):
        path = Path(source).resolve()
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
                return module
        source, folder = path.stem, str(path.parent)
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}"
        raise UsageError(
            f"Cannot load the {what} {spec!r}. Importing it raised {reason}"
        ) from error
