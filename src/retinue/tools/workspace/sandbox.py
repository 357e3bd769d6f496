"""What a command may see: its environment, and the sandbox that bubblewrap makes."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from retinue.tools.workspace import protected

INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE")
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# The rest of /etc stays hidden, since it may hold passwords and keys.
ETC = ("alternatives", "fonts", "group", "ld.so.cache", "localtime", "os-release", "passwd")
PROBE_SECONDS = 10


class Sandbox:
    def __init__(
        self, root: Path, *, wanted: bool, readable: Sequence[Path], env: Mapping[str, str]
    ) -> None:
        self.root = root
        self.wanted = wanted
        # A command could turn a path through the workspace into a link to anywhere. So sources are
        # resolved now, and those in the workspace, which is readable anyway, are left out.
        self.mounts = {root: root}
        for path in readable:
            if not (real := Path(os.path.realpath(path))).is_relative_to(root):
                self.mounts[real if path.is_relative_to(root) else path] = real
        self.readable = readable
        self.env = env
        self._lock = threading.Lock()
        self._probe = self
        self._running = 0
        # What the workspace held when no command was running.
        self._stores: list[Path] = []
        self._git: set[Path] = set()

    def at(self, root: Path) -> Sandbox:
        """A sandbox for another folder, with the same settings and the same verdict."""
        other = Sandbox(root, wanted=self.wanted, readable=self.readable, env=self.env)
        other._probe = self
        return other

    def problem(self) -> str | None:
        """Why commands run unconfined, or None. The first call tries bubblewrap, and blocks."""
        with self._probe._lock:  # One verdict for good: approval and the command must not get two.
            return self._probe._verdict

    @contextmanager
    def command(self, script: str) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The arguments and the environment that run `script`, for as long as it runs."""
        if self.problem():
            yield [_shell(), "-c", script], self._environment()
            return
        with self._lock:
            found = protected.protected_in(self.root)
            # A running command could swap what it made for a link, which a mount would follow.
            if not self._running:
                self._stores, self._git = protected.stores_among(found.files), found.git
            self._running += 1
        try:
            yield self._confined(script, self._covers(script, found))
        finally:
            with self._lock:
                self._running -= 1

    def _covers(self, script: str, found: protected.ProtectedPaths) -> list[str]:
        """Mounts that keep a command from stores and `.env` files, and from changing `.git`."""
        stores, flags = [*protected.own_stores(self.root), *self._stores], []
        git = set() if protected.WRITING_GIT.search(script) else found.git
        read_only, newer = git & self._git, git - self._git
        pinned = {
            f for path in (*stores, *read_only) for f in path.parents if self.root in f.parents
        }
        for folder in sorted(pinned | read_only):  # A mount point cannot be renamed.
            if os.path.realpath(folder) == str(folder) and folder.exists():
                is_fixed = not read_only.isdisjoint([folder, *folder.parents])
                flags += ["--ro-bind" if is_fixed else "--bind", str(folder), str(folder)]
        beside = [
            place / file.name
            for place, source in self.mounts.items()
            for file in (source.glob(".env*") if source != self.root else ())
            if protected.is_env(file.name) and file.is_file() and not file.is_symlink()
        ]
        hidden = {*protected.files_of(stores), *found.env, *beside, *filter(Path.is_file, newer)}
        for path in hidden:
            flags += ["--ro-bind", os.devnull, str(path)]
        # A command could give itself the right to open a closed folder.
        for folder in sorted([*found.closed, *filter(Path.is_dir, newer)], reverse=True):
            flags += ["--tmpfs", str(folder), "--remount-ro", str(folder)]
        return flags

    @cached_property
    def _verdict(self) -> str | None:
        if not self.wanted:
            return "The workspace was made with sandbox=False."
        if sys.platform != "linux":
            return "bubblewrap runs only on Linux."
        if not self._bwrap:
            return "bubblewrap is not installed: there is no bwrap on PATH."
        self.root.mkdir(parents=True, exist_ok=True)
        arguments, env = self._confined(":", [])
        try:
            probe = subprocess.run(
                arguments,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=PROBE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap does not work here: {error}"
        said = probe.stderr.decode(errors="replace").strip()
        return f"bubblewrap does not work here: {said}" if probe.returncode else None

    @cached_property
    def _bwrap(self) -> str:
        # A virtual environment in the workspace may be on PATH, and a model can write there.
        folders = [Path(os.path.realpath(folder)) for folder in os.get_exec_path()]
        outside = [str(folder) for folder in folders if not folder.is_relative_to(self.root)]
        return shutil.which("bwrap", path=os.pathsep.join(outside)) or ""

    def _environment(self, **own: str) -> dict[str, str]:
        inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
        return {**inherited, "TERM": "dumb", **own, **self.env}

    def _confined(self, script: str, covers: list[str]) -> tuple[list[str], dict[str, str]]:
        # The command starts in a new session already. `--new-session` would only take it out of
        # the process group that a timeout ends.
        flags = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
        flags += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        for path in (*SYSTEM, *(f"/etc/{name}" for name in ETC)):
            flags += ["--ro-bind-try", path, path]
        home = os.path.realpath(os.path.expanduser("~"))
        if home.startswith("/usr/") and os.access(home, os.W_OK):
            flags += ["--tmpfs", home]
        # Outermost first, so that a readable folder around the workspace does not cover it.
        for place, source in sorted(self.mounts.items()):
            flags += ["--bind" if source == self.root else "--ro-bind", str(source), str(place)]
        flags += [*covers, "--remount-ro", "/", "--chdir", str(self.root)]
        env = self._environment(HOME="/tmp", TMPDIR="/tmp")
        return [self._bwrap, *flags, "--", _shell(), "-c", script], env


def _shell() -> str:
    return shutil.which("bash", path=os.defpath) or "/bin/sh"
