"""The shell commands in the manual: finding them, checking their words, and running them."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import typer.main

from retinue.cli.app import app

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These install, rebuild the checkout, or need another machine or the reader's own crew. Only their
# words are checked.
NOT_RUN = re.compile(r"^(pip|make|export) |postgresql://|--orchestrator crew:run")
ID = re.compile(r"\b[0-9a-f]{12}\b")


def commands(language, body):
    """Each command of a block, and in a console the output that is shown for it."""
    body = body.replace("\\\n", " ")
    if language == "console":
        for part in re.split(r"(?m)^\$ ", body)[1:]:
            yield tuple(part.split("\n", 1))
    elif language == "sh":
        for line in re.findall(r"(?:[^\n'\"#]|'[^']*'|\"[^\"]*\"|#.*)+", body):
            yield line, None


@cache
def cli():
    """Every command and group, by its words. The root's are none."""

    def walk(words, command):
        yield " ".join(words), command
        for name, inner in getattr(command, "commands", {}).items():
            yield from walk([*words, name], inner)

    return dict(walk([], typer.main.get_command(app)))


def flags(command):
    options = [p for p in command.params if p.param_type_name == "option" and not p.hidden]
    return {flag for option in options for flag in option.opts}


def faults(line):
    """What a command names that is not there: a command, flag, example, make target or extra."""
    for part in line.split(" | "):
        part = re.sub(r"^(\w+=\S+ )+", "", part)
        if not part.startswith(("retinue ", "make ", "pip install ")):
            continue
        program, *words = shlex.split(part, comments=True)
        if program == "retinue":
            yield from _retinue_faults(words)
        elif program == "make":
            if not re.search(rf"(?m)^{words[0]}:", (ROOT / "Makefile").read_text("utf-8")):
                yield f"make {words[0]}"
        else:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            named = re.findall(r"\w+", "".join(re.findall(r"\[(.*?)\]", part)))
            yield from set(named) - set(project["optional-dependencies"])


def _retinue_faults(words):
    name = ""
    while words and hasattr(cli()[name], "commands") and words[0].isalpha():
        name = f"{name} {words.pop(0)}".strip()
        if name not in cli():
            yield f"retinue {name}"
            return
    for word in words:
        if re.match(r"--?[a-z]", word) and word not in {"--help", *flags(cli()[name])}:
            yield f"retinue {name} {word}"
        if word.startswith(("examples/", "tests/gallery/")):
            yield from () if (ROOT / word.partition(":")[0]).exists() else [word]


class Shell(ExitStack):
    """Runs a page's commands as a reader would, but on RETINUE_MODEL and on a free port.

    A command must print what the page shows, where `...` is anything, or else exit with 0. The id
    of a pending item on the page stands for the one that was really printed.
    """

    def __init__(self):
        super().__init__()
        self._ids = {}
        self._port = None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._options = {
            "env": os.environ | {"PATH": path, "PYTEST_ADDOPTS": ""},
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "encoding": "utf-8",
            "shell": True,
        }

    def run(self, line, shown):
        if NOT_RUN.search(line):
            return
        line = re.sub(r" --(model|port) \S+", "", line)
        line = ID.sub(lambda found: self._ids[found[0]], line)
        if line.startswith("cd "):
            os.chdir(line.removeprefix("cd "))
        elif line.startswith("retinue serve "):
            self._serve(line)
        else:
            self._check(self._aimed(line) if line.startswith("curl ") else line, shown)

    def _serve(self, line):
        line = line.replace("retinue serve", "exec retinue serve --port 0", 1)
        server = self.enter_context(subprocess.Popen(line, **self._options))
        self.callback(server.kill)
        said = ""
        while not (found := re.search(r"Serving .* at http://127.0.0.1:(\d+)", said)):
            said += (more := server.stdout.readline())
            assert more, said
        self._port = found[1]

    def _aimed(self, curl):
        """At the page's server. With a made-up pending id, an error is the right answer."""
        curl, aimed = re.subn(r"(localhost|127\.0\.0\.1):\d+", f"127.0.0.1:{self._port}", curl)
        assert aimed == 1 and self._port, curl
        return curl if "PENDING_ID" in curl else curl.replace("curl", "curl --fail", 1)

    def _check(self, line, shown):
        typed = "Hello\n" if line.startswith("retinue chat") else ""
        done = subprocess.run(line, input=typed, timeout=300, **self._options)
        if shown is None:
            assert done.returncode == 0, f"{line}\n{done.stdout}"
            return
        pattern = ID.sub(r"(\\w{12})", re.escape(shown)).replace(r"\.\.\.", ".*")
        found = re.fullmatch(pattern, done.stdout, re.DOTALL)
        assert found, f"{line}\n{done.stdout}"
        self._ids |= zip(ID.findall(shown), found.groups(), strict=True)
