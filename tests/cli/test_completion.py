"""Completion, installed into an empty home folder and tried with the Tab key in each real shell."""

import os
import shutil
import subprocess
import sysconfig

import pytest

from tests.support import command

SHELLS = {"bash": ["-i"], "zsh": ["-d", "-i"], "fish": ["-i"]}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_options_and_files(shell, folder, monkeypatch):
    if not shutil.which(shell):
        pytest.skip(f"It needs {shell}.")
    for name in "ZDOTDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("TERM", "dumb")  # Or fish would wait for the terminal's answers.
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    # With this folder there, fish does not start to read every manual page.
    (folder / ".local/share/fish/generated_completions").mkdir(parents=True)
    (folder / ".cache/fish/generated_completions").mkdir(parents=True)
    # The second command keeps the shell alive as the parent, by which it is recognised.
    subprocess.run([shell, "-c", "retinue --install-completion; true"], check=True)

    (folder / "shop.py").write_text("from agents import echo")
    monkeypatch.setattr(command, "COMMAND", [shell, *SHELLS[shell]])
    with command.Terminal() as terminal:
        terminal.type("echo re''ady\n")
        terminal.expect("ready")
        first = "\t" * (shell == "zsh")  # There, the first Tab only loads typer's script.
        terminal.type(f"retinue che{first}\t sho\t --js\t\n")
        terminal.expect('{"agent":"echo","errors":0')
