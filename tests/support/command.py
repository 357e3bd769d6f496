"""The real command in a child process: behind pipes, or on a pseudo-terminal."""

import codecs
import json
import os
import re
import select
import shlex
import subprocess
import sys

from tests.support.processes import PATIENCE

COMMAND = [sys.executable, "-W", "error", "-m", "retinue"]


def retinue(*args, stdin="", **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    done = subprocess.run(
        [*COMMAND, *args], input=stdin, encoding="utf-8", timeout=PATIENCE, check=False, **options
    )
    assert "Exception ignored" not in done.stderr, done.stderr
    return done


def start(*args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*COMMAND, *args], encoding="utf-8", **pipes)


def succeeds(*args, **options):
    done = retinue(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fails(code, *args, **options):
    """The one message that the command ends with."""
    done = retinue(*args, **options)
    assert done.returncode == code, done.stderr
    assert not done.stdout
    assert len(re.findall("^Error: ", done.stderr, re.MULTILINE)) == 1, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def advised(text, wish):
    """The arguments of the command that `text` gives after `wish`, as a shell would read them."""
    program, *args = shlex.split(re.search(f"{wish}: (.*)", text)[1])
    assert program == "retinue"
    return args


class Terminal:
    """Runs the command on a terminal. `raw` is all that it wrote, and `text` what is left to see.

    As on a real screen, the cursor cannot go back to a line that has scrolled off.
    """

    def __init__(self, *args, height=24, width=80):
        import termios

        self.height, self.raw, self._seen = height, "", 0
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (height, width))
        # Without `env` it would inherit the LINES that readline sets, unknown to os.environ.
        self._process = subprocess.Popen(
            [*COMMAND, *args], env=os.environ, preexec_fn=lambda: os.login_tty(slave)
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._master)

    def expect(self, text):
        while (at := self.raw.find(text, self._seen)) < 0:
            assert self._read(), f"It ended without {text!r}:\n{self.text}"
        self._seen = at + len(text)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def answer(self, prompt, line):
        self.expect(prompt)
        self.type(f"{line}\n")

    def interrupt(self, prompt):
        """Press Ctrl-C at `prompt`. Python's readline misses one just as it starts to wait."""
        self.expect(prompt)
        for _ in range(10):
            self.type("\x03")
            while select.select([self._master], [], [], 3)[0]:
                if not self._read() or "\n" in self.raw[self._seen :]:
                    return

    def wait(self):
        while self._read():
            pass
        return self._process.wait(PATIENCE)

    @property
    def text(self):
        lines, row, column = [""], 0, 0
        for piece in re.findall(r"\x1b\[[\d;?]*[A-Za-z]|[\r\n]|[^\x1b\r\n]+", self.raw):
            if piece == "\n":
                row += 1
                lines += [""] * (row == len(lines))
            elif piece == "\r":
                column = 0
            elif piece == "\x1b[1A":
                row = max(row - 1, len(lines) - self.height, 0)
            elif piece == "\x1b[2K":
                lines[row] = ""
            elif not piece.startswith("\x1b"):
                line = lines[row].ljust(column)
                lines[row] = line[:column] + piece + line[column + len(piece) :]
                column += len(piece)
        shown = "\n".join(line.rstrip() for line in lines).strip()
        return re.sub(r"(\d+ min )?[\d.]+ s\b", "T", shown)

    def _read(self):
        assert select.select([self._master], [], [], PATIENCE)[0], f"It hangs:\n{self.text}"
        try:
            data = os.read(self._master, 65536)
        except OSError:  # How Linux says that the other side has closed.
            return False
        self.raw += self._decoder.decode(data)
        return bool(data)
