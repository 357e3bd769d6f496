"""The workspace and its tools, whose docstrings are written for a model."""

from __future__ import annotations

import asyncio
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, cast

from retinue._util.checks import check_count, check_seconds
from retinue.kernel import (
    HIDDEN,
    BaseAgent,
    BaseTool,
    InvocationContext,
    ToolError,
    ToolSpec,
    UsageError,
    choices,
)
from retinue.sessions.tasks import parent_of
from retinue.tools.function import FunctionTool
from retinue.tools.workspace import files, finding, grep, shell
from retinue.tools.workspace.deadline import within
from retinue.tools.workspace.files import FileEdit
from retinue.tools.workspace.protected import WRITING_GIT, is_git, protected_in
from retinue.tools.workspace.root import RootFolder
from retinue.tools.workspace.sandbox import Sandbox
from retinue.tools.workspace.shells import BackgroundCommands

# A server with many users sets this key, so that a worker in any process knows of them.
MANY_USERS = f"{HIDDEN}many_users"
FolderPath = str | os.PathLike[str]

MAX_EDITS = 100
OTHER_NAMES = {"find": "old_string", "replace": "new_string"}


class MultiEditTool(FunctionTool):
    """Also takes its edits in the forms that models know from other tools of this kind."""

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        edits, rest = arguments.get("edits"), dict(arguments)
        if isinstance(edits, list) and all(isinstance(each, dict) for each in edits):
            common = {"path": rest.pop("path")} if "path" in rest else {}
            rest["edits"] = [common | {OTHER_NAMES.get(k, k): e[k] for k in e} for e in edits]
        return super().validate(rest)


class BashTool(FunctionTool):
    """Shows `background` only where it is of use, so others' recordings and approvals fit."""

    offers_background = False

    @property
    def spec(self) -> ToolSpec:
        description, parameters = self.signature.document()
        fields = dict(parameters["properties"])
        if not self.offers_background:
            del fields["background"]
        return ToolSpec(self.name, description, parameters | {"properties": fields})

    def describe(self, validated: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in validated.items() if value or name != "background"}


class ParentsContext:
    """A task's context with the id of its parent's session, whose folder the task works in."""

    def __init__(self, ctx: InvocationContext, session_id: str) -> None:
        self._ctx = ctx
        self.session_id = session_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


class Workspace:
    """A folder that agents may read, change and run commands in. The first write makes it.

    Commands run under bubblewrap. Where that does not work, each one needs approval. No tool
    reads a `.env` file, and a write under `.git` needs approval.

    Files are UTF-8, unless a byte-order mark says otherwise, and one with a NUL is not read. A
    write keeps permission bits, but not hard links or extended attributes, and refuses a read-only
    file or a SQLite database. Secrets are masked in what a model reads, so it should change such a
    file with `fs_edit`. Parallel branches lose no edit, but commands and other processes take no
    lock.

    Args:
        root: The folder, or a function of the context that gives one for each user or session.
            A background task sees its parent's session id there. An id with a slash is refused.
        shared: Let a server with many users give them all this one folder.
        sandbox: False runs commands unconfined and unasked, with all the rights of this process.
        readable: Paths that a sandboxed command may also read, such as a toolchain.
        env: Variables for commands, which inherit only `PATH`, `HOME`, `USER`, `LOGNAME`,
            `TMPDIR`, `TZ` and the locale.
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
    # Given only by name, since a permission that denies the usual writers may not know of these.
    EXTRAS: ClassVar[tuple[str, ...]] = ("fs_multi_edit", "bash_logs", "bash_kill")

    def __init__(
        self,
        root: FolderPath | Callable[[InvocationContext], FolderPath],
        *,
        shared: bool = False,
        sandbox: bool = True,
        readable: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        command_timeout: float = 120,
        search_timeout: float = 10,
        max_output: int = 20_000,
    ) -> None:
        self._choose = root if callable(root) else None
        # Until a run has chosen a folder, any will do to find out whether the sandbox works.
        self._root = _root_at(Path(__file__).parent if callable(root) else root)
        self.shared = shared is True
        if not isinstance(sandbox, bool):  # No None from a missing setting may turn it off.
            raise UsageError(f"sandbox is {sandbox!r}. Give True or False.")
        check_count("max_output", max_output, least=100)
        check_seconds("command_timeout", command_timeout)
        check_seconds("search_timeout", search_timeout)
        self._sandbox = Sandbox(
            self._root.path, wanted=sandbox, readable=_existing(readable), env=_variables(env or {})
        )
        self._sandbox_at = lru_cache(1024)(self._sandbox.at)
        self._command_timeout = command_timeout
        self._search_timeout = search_timeout
        self._cap = max_output
        self._commands = BackgroundCommands()
        self._shell = BashTool(
            self._bash, name="bash_run", requires_approval=sandbox and self._exposed
        )
        tools = [
            FunctionTool(self._read, name="fs_read", read_only=True),
            FunctionTool(
                self._write, name="fs_write", idempotent=True, requires_approval=self._is_under_git
            ),
            FunctionTool(self._edit, name="fs_edit", requires_approval=self._is_under_git),
            FunctionTool(self._glob, name="fs_glob", read_only=True),
            FunctionTool(self._grep, name="fs_grep", read_only=True),
            self._shell,
            MultiEditTool(self._edit_all, name="fs_multi_edit", requires_approval=self._edits_git),
            FunctionTool(self._logs, name="bash_logs", read_only=True),
            FunctionTool(self._kill, name="bash_kill", idempotent=True),
        ]
        self._tools = {tool.name: tool for tool in tools}
        self._shell.approval_warning = self._approval_warning

    def __repr__(self) -> str:
        return f"Workspace({self._choose or str(self.root)!r})"

    @property
    def root(self) -> Path:
        """The folder's real path."""
        if self._choose:
            raise UsageError(
                "This workspace has no single folder: its function gives each run one."
            )
        return self._root.path

    def tools(self, *names: str) -> list[BaseTool]:
        """The tools of these names, or else the six in `NAMES`."""
        for name in names:
            if not isinstance(name, str):
                raise UsageError("Give each tool's name by itself: tools('fs_read', 'fs_grep').")
            if name not in self._tools:
                raise UsageError(f"A workspace has no tool {name!r}. {choices(name, self._tools)}")
        self._shell.offers_background |= "bash_logs" in names or "bash_kill" in names
        return [self._tools[name] for name in dict.fromkeys(names or self.NAMES)]

    def kill_commands(self, session_ids: Collection[str] | None = None) -> None:
        """End the background commands of these sessions, or of all, and wait until they have."""
        self._commands.kill(session_ids)

    def sandbox_problem(self) -> str | None:
        """Why commands are not sandboxed, or None if they are. The first call runs a probe."""
        return self._sandbox.problem()

    def _root_for(self, ctx: InvocationContext) -> RootFolder:
        if self._choose is None:
            if not self.shared and ctx.state.get(MANY_USERS):
                raise one_folder(ctx.agent)
            return self._root
        if parent_id := parent_of(ctx.session_id):
            ctx = cast(InvocationContext, ParentsContext(ctx, parent_id))
        root = _root_at(path := self._choose(ctx))
        for id in ctx.user_id, ctx.session_id:  # A client may choose these, and so the path.
            is_path = re.search(r"[/\\]|^\.\.?$", id)
            if is_path and os.path.normpath(id).strip("./\\") in os.fspath(path):
                raise ToolError(f"The id {id!r} cannot name a folder, so there is no workspace.")
        return root

    def _is_under_git(self, path: str, ctx: InvocationContext) -> bool:
        root = self._root_for(ctx)
        return any(
            map(is_git, (*Path(path).parts, *root.resolve(path).relative_to(root.path).parts))
        )

    def _edits_git(self, edits: list[FileEdit], ctx: InvocationContext) -> bool:
        return any(self._is_under_git(each.path, ctx) for each in edits)

    async def _exposed(self, command: str, ctx: InvocationContext) -> bool:
        if await asyncio.to_thread(self.sandbox_problem) is not None:
            return True
        if not WRITING_GIT.search(command):
            return False
        return bool((await asyncio.to_thread(protected_in, self._root_for(ctx).path)).git)

    async def _approval_warning(self) -> str:
        if problem := await asyncio.to_thread(self.sandbox_problem):
            return f"It runs unconfined, with all the rights of this process. {problem}"
        return ""

    async def _search(
        self, ctx: InvocationContext, search: Callable[..., str], *args: Any, **options: Any
    ) -> str:
        work = partial(search, self._root_for(ctx), *args, cap=self._cap, **options)
        return await within(self._search_timeout, ctx, work)

    async def _read(
        self, path: str, *, offset: int = 1, limit: int | None = None, ctx: InvocationContext
    ) -> str:
        """Read a text file. A long one comes in pages, and each says how to get the next.

        Args:
            path: Relative to the workspace.
            offset: The line to start at.
            limit: The most lines to read.
        """
        return await self._search(ctx, files.read, ctx.state, path, offset=offset, limit=limit)

    def _write(self, path: str, content: str, ctx: InvocationContext) -> str:
        """Write a whole file, in place of any that is there. Missing folders are made.

        Args:
            path: Relative to the workspace.
        """
        return files.write(self._root_for(ctx), ctx.state, path, content)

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
        return self._edit_all([FileEdit(path, old_string, new_string, replace_all)], ctx)

    def _edit_all(self, edits: list[FileEdit], ctx: InvocationContext) -> str:
        """Make several replacements in order, in one file or many. If one fails, none is made."""
        if not 0 < len(edits) <= MAX_EDITS:
            raise ToolError(f"Give from 1 to {MAX_EDITS} edits.")
        return files.edit(self._root_for(ctx), ctx.state, edits)

    async def _glob(self, pattern: str, *, skip: int = 0, ctx: InvocationContext) -> str:
        """List the files and folders whose paths match a pattern.

        Args:
            pattern: Such as * for the top folder, or src/**/*.{c,h} for any depth under src.
            skip: How many matches to pass over.
        """
        return await self._search(ctx, finding.glob, pattern, skip=skip)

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
        pattern = re.escape(pattern) if literal else pattern
        return await self._search(ctx, grep.grep, pattern, path, ignore_case=ignore_case, skip=skip)

    async def _bash(
        self,
        command: str,
        *,
        timeout: float | None = None,
        background: bool = False,
        ctx: InvocationContext,
    ) -> str | dict[str, str]:
        """Run a shell command in the workspace, and give its output.

        Each call is a new shell, with no input and maybe no network. Background jobs end with it.

        Args:
            timeout: Seconds, to stop it sooner than the workspace would.
            background: Leave it running, and give a shell_id for bash_logs and bash_kill at once.
        """
        if timeout is not None and not timeout > 0:
            raise ToolError("timeout is in seconds, and must be above 0.")
        seconds = min(timeout or self._command_timeout, self._command_timeout)
        root = self._root_for(ctx)
        sandbox = self._sandbox_at(root.path) if self._choose else self._sandbox
        if not background:
            return await within(seconds, ctx, partial(shell.run, sandbox, command, cap=self._cap))
        if self._shell.offers_background:  # Else nothing could end it.
            seconds = timeout or math.inf
        id = f"shell-{ctx.idempotency_key[:8]}"
        self._commands.start(_owner(ctx), id, sandbox, command, seconds, self._cap)
        return {"status": "running", "shell_id": id}

    async def _logs(self, shell_id: str, ctx: InvocationContext) -> str:
        """What a background command has written so far, and whether it has ended."""
        return self._commands.find(_owner(ctx), shell_id).logs()

    def _kill(self, shell_id: str, ctx: InvocationContext) -> str:
        """End a background command and all that it started, and give its output."""
        (command := self._commands.find(_owner(ctx), shell_id)).kill()
        return command.logs()


def _owner(ctx: InvocationContext) -> tuple[str, str]:
    """A session shares its background commands with its tasks."""
    return ctx.user_id, parent_of(ctx.session_id) or ctx.session_id


def workspaces_of(agents: Iterable[BaseAgent]) -> list[Workspace]:
    owners = (_owner_of(tool) for agent in agents for tool in agent.tools or ())
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, Workspace)))


def _owner_of(tool: object) -> object:
    return getattr(getattr(tool, "fn", None), "__self__", None)


def one_folder(agent: BaseAgent) -> UsageError:
    return UsageError(
        f"The workspace of {agent.name!r} is one folder, so users could read each other's files. "
        "Give it a function that picks a folder for each user, or say Workspace(path, shared=True)."
    )


def has_one_folder(tool: object) -> bool:
    """Whether `tool` is of a workspace that gives every user one folder, and is not `shared`."""
    return isinstance(owner := _owner_of(tool), Workspace) and not (owner._choose or owner.shared)


def _root_at(path: object) -> RootFolder:
    if not (isinstance(path, str | os.PathLike) and os.fspath(path)):
        raise UsageError(f"A workspace is the path of a folder, not {path!r}.")
    root = RootFolder(path)
    if os.path.exists(root.path) and not root.path.is_dir():
        raise UsageError(f"The workspace {root.path} is a file. Give a folder.")
    return root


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
