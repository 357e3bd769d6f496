"""The package, its command and SQLite need nothing that only POSIX has."""

import json
import subprocess
import sys

import pytest

# These libraries pick their POSIX parts by platform, so they are loaded before the names go.
WITHOUT_POSIX = """
import asyncio, concurrent.futures.thread, os, shutil, signal, socket, subprocess, sys, tempfile
if sys.argv[1:] == ["--all"]:
    import filelock, mcp, numpy

for name in "fcntl grp pty pwd readline resource syslog termios tty".split():
    sys.modules[name] = None
for module, names in {
    os: "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_SYNC WNOHANG chown fchmod fchown fdatasync "
    "fork forkpty getegid geteuid getgid getpgid getuid killpg lockf mkfifo openpty pread pwrite "
    "register_at_fork sched_getaffinity setsid statvfs sysconf uname wait environb",
    signal: "SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1 SIGUSR2 "
    "SIGWINCH alarm pthread_kill pthread_sigmask setitimer",
    asyncio.unix_events._UnixSelectorEventLoop: "add_signal_handler remove_signal_handler",
}.items():
    for name in names.split():
        if name in vars(module):
            delattr(module, name)
"""
IMPORT_ALL = """
import importlib, pkgutil, retinue
for module in pkgutil.walk_packages(retinue.__path__, "retinue."):
    if module.name != "retinue.__main__":
        print(importlib.import_module(module.name).__name__)
"""
COMMAND = "from retinue.cli import main; main()"
AGENT = """
from retinue import FunctionAgent
async def ask(ctx):
    return f"Hello, {await ctx.ask('Who is it?')}"
agent = FunctionAgent(ask)
"""


def python(code, *args, folder, status=0):
    command = [sys.executable, "-c", WITHOUT_POSIX + code, *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stdout


@pytest.mark.slow
def test_every_module_imports(tmp_path):
    names = python(IMPORT_ALL, "--all", folder=tmp_path).split()
    assert {"retinue.cli.app", "retinue.tools.workspace.shell"} < set(names)


def test_a_run_pauses_and_resumes_in_sqlite(tmp_path):
    def retinue(*args, status=0):
        return python(COMMAND, *args, "--db", "s.db", folder=tmp_path, status=status)

    (tmp_path / "a.py").write_text(AGENT)
    paused = retinue("run", "a.py", "Hi", "--session", "s", "--json", status=3)
    (pending,) = json.loads(paused.splitlines()[-1])["pending"]
    assert retinue("resume", "a.py", "s", "--answer", f"{pending['id']}=Ana") == "Hello, Ana\n"
    retinue("sessions", "export", "s", "--out", "s.jsonl")
    assert retinue("sessions", "import", "s.jsonl", "--as", "copy") == "copy\n"
