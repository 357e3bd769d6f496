"""The six tools, as a model sees them. Their docstrings are written for it."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar

from retinue._util.checks import check_count, check_seconds
from retinue.kernel import BaseTool, InvocationContext, ToolError, UsageError, choices
from retinue.tools.function import FunctionTool
from retinue.tools.workspace import files, finding, grep, shell
from retinue.tools.workspace.deadline import within
from retinue.tools.workspace.root import RootFolder
from retinue.tools.workspace.sandbox import Sandbox


class Workspace:
    """A folder that agents may read, change and run commands in. The first write makes it.

    Commands run under bubblewrap. Where that does not work, each one needs approval.

    Args:
        sandbox: False runs commands unconfined and unasked, with all the rights of this process.
        readable: Paths that a sandboxed command may also read, such as a toolchain.
        env: Variables for commands, which inherit only a few such as `PATH`.
        command_timeout: The most seconds that a command may take.
        search_timeout: The most seconds that a read, glob or grep may take.
        max_output: Characters in one result, notes aside.
    """

    NAMES: ClassVar[tuple[str, ...]] = (
        "fs_read",
        "fs_write",
        "fs_edit",
        "fs_glob",
        "fs_grep",
        "bash_run",
    )

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        sandbox: bool = True,
        readable: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        command_timeout: float = 120,
        search_timeout: float = 10,
        max_output: int = 20_000,
    ) -> None:
        if not (isinstance(root, str | os.PathLike) and os.fspath(root)):
            raise UsageError(f"A workspace is the path of a folder, not {root!r}.")
        self._root = RootFolder(root)
        if os.path.exists(self.root) and not self.root.is_dir():
            raise UsageError(f"The workspace {self.root} is a file. Give a folder.")
        if not isinstance(sandbox, bool):  # No None from a missing setting may turn it off.
            raise UsageError(f"sandbox is {sandbox!r}. Give True or False.")
        check_count("max_output", max_output, least=100)
        check_seconds("command_timeout", command_timeout)
        check_seconds("search_timeout", search_timeout)
        self._sandbox = Sandbox(
            self.root, wanted=sandbox, readable=_existing(readable), env=_variables(env or {})
        )
        self._command_timeout = command_timeout
        self._search_timeout = search_timeout
        self._cap = max_output
        tools = [
            FunctionTool(self._read, name="fs_read", read_only=True),
            FunctionTool(self._write, name="fs_write", idempotent=True),
            FunctionTool(self._edit, name="fs_edit"),
            FunctionTool(self._glob, name="fs_glob", read_only=True),
            FunctionTool(self._grep, name="fs_grep", read_only=True),
            FunctionTool(self._bash, name="bash_run", requires_approval=sandbox and self._exposed),
        ]
        self._tools = {tool.name: tool for tool in tools}
        self._tools["bash_run"].approval_warning = self._approval_warning

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @property
    def root(self) -> Path:
        """The folder's real path."""
        return self._root.path

    def tools(self, *names: str) -> list[BaseTool]:
        """The tools of these names, or all six."""
        for name in names:
            if name not in self.NAMES:
                raise UsageError(f"A workspace has no tool {name!r}. {choices(name, self.NAMES)}")
        return [self._tools[name] for name in dict.fromkeys(names or self.NAMES)]

    def sandbox_problem(self) -> str | None:
        """Why commands are not sandboxed, or None if they are. The first call runs a probe."""
        return self._sandbox.problem()

    async def _exposed(self, command: str) -> bool:
        return await asyncio.to_thread(self.sandbox_problem) is not None

    async def _approval_warning(self) -> str:
        if problem := await asyncio.to_thread(self.sandbox_problem):
            return f"It runs unconfined, with all the rights of this process. {problem}"
        return ""

    async def _read(
        self, path: str, *, offset: int = 1, limit: int | None = None, ctx: InvocationContext
    ) -> str:
        """Read a text file. A long one comes in pages, and each says how to get the next.

        Args:
            path: Relative to the workspace.
            offset: The line to start at.
            limit: The most lines to read.
        """
        work = partial(
            files.read, self._root, ctx.state, path, offset=offset, limit=limit, cap=self._cap
        )
        return await within(self._search_timeout, ctx, work)

    def _write(self, path: str, content: str, ctx: InvocationContext) -> str:
        """Write a whole file, in place of any that is there. Missing folders are made.

        Args:
            path: Relative to the workspace.
        """
        return files.write(self._root, ctx.state, path, content)

    def _edit(
        self,
        path: str,
        old_string: str,
        new_string: str,
        *,
        replace_all: bool = False,
        ctx: InvocationContext,
    ) -> str:
        """Replace some text in a file, and leave the rest as it is.

        Args:
            path: Relative to the workspace.
            old_string: The exact text. It must occur just once, unless replace_all is set.
        """
        return files.edit(
            self._root, ctx.state, path, old_string, new_string, replace_all=replace_all
        )

    async def _glob(self, pattern: str, *, skip: int = 0, ctx: InvocationContext) -> str:
        """List the files and folders whose paths match a pattern.

        Args:
            pattern: Such as * for the top folder, or src/**/*.{c,h} for any depth under src.
            skip: How many matches to pass over.
        """
        work = partial(finding.glob, self._root, pattern, skip=skip, cap=self._cap)
        return await within(self._search_timeout, ctx, work)

    async def _grep(
        self,
        pattern: str,
        path: str = ".",
        *,
        literal: bool = False,
        ignore_case: bool = False,
        skip: int = 0,
        ctx: InvocationContext,
    ) -> str:
        """Find the lines that match a pattern, as path:line:text.

        Args:
            pattern: A Python regular expression, or plain text if literal is set.
            path: A file, a folder, or a glob pattern such as **/*.py.
            skip: How many matches to pass over.
        """
        work = partial(
            grep.grep,
            self._root,
            re.escape(pattern) if literal else pattern,
            path,
            ignore_case=ignore_case,
            skip=skip,
            cap=self._cap,
        )
        return await within(self._search_timeout, ctx, work)

    async def _bash(
        self, command: str, *, timeout: float | None = None, ctx: InvocationContext
    ) -> str:
        """Run a shell command in the workspace, and give its output.

        Each call is a new shell, with no input and maybe no network. Background jobs end with it.

        Args:
            timeout: Seconds, to stop it sooner than the workspace would.
        """
        if timeout is not None and not timeout > 0:
            raise ToolError("timeout is in seconds, and must be above 0.")
        seconds = min(timeout or self._command_timeout, self._command_timeout)
        work = partial(shell.run, self._sandbox, command, cap=self._cap)
        return await within(seconds, ctx, work)


def _existing(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    if isinstance(paths, str | os.PathLike):
        raise UsageError(f"readable is a list of paths: readable=[{paths!r}].")
    found = [Path(os.path.abspath(os.path.expanduser(path))) for path in paths]
    for path in found:
        if not path.exists():
            raise UsageError(f"{path} is in readable, but does not exist.")
    return found


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise UsageError(f"env[{name!r}] is {type(value).__name__}. Names and values are text.")
    return dict(env)
