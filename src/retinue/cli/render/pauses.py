"""What a paused run waits for, put to a person: as a prompt, or as commands to choose from."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from retinue.cli.render import output
from retinue.cli.render.text import label, literal, preview
from retinue.kernel import Allow, Answer, Decision, Deny, Pending, Retry

# For each kind of pending item: what a person may want, and the flag that says so.
CHOICES = {
    "approval": [("To allow it", "--allow", ""), ("To deny it", "--deny", "")],
    "question": [("To answer", "--answer", "=ANSWER"), ("To decline", "--deny", "")],
    "in_doubt": [
        ("If it did not, run it again", "--retry", ""),
        ("If it did, give its result", "--answer", "=RESULT"),
        ("To go on without it", "--deny", ""),
    ],
}
EXEMPT = "A tool that is marked read_only or idempotent is never in doubt."


def describe(item: Pending) -> str:
    """Who waits for what. Arguments are whole, one to a line, and none can pose as another."""
    who = " > ".join(item.path)
    if item.kind == "question":
        return "\n  │ ".join([f"{who} asks:", *item.prompt.splitlines()])
    tool = label(item.tool or "")
    if item.kind == "approval":
        head = f"{who} needs approval to call {tool}"
        if item.warning:
            head += f". {preview(item.warning)}"
    else:
        head = f"{who} started {tool}, which left no result. Did it take effect?"
    arguments = (item.arguments or {}).items()
    return "\n".join([head, *(f"  {label(name)}: {literal(value)}" for name, value in arguments)])


def instructions(pending: Sequence[Pending], resume: Callable[..., str]) -> str:
    """Each item, and the commands that decide it. `resume` makes a command from its flags."""
    lines = []
    for item in pending:
        lines += ["", describe(item)]
        for wish, flag, value in CHOICES[item.kind]:
            lines.append(f"{wish}: {resume(flag, item.id + value)}")
        if item.kind == "in_doubt":
            lines.append(EXEMPT)
    return "\n".join([*lines, "", f"To end the run: {resume('--cancel')}"])


def cut_short(pending: Sequence[Pending], resume: Callable[..., str] | None) -> str:
    """The effects that a stopped run left in doubt, and if it is stored, how to settle each."""
    lines = []
    for item in pending:
        lines += ["", f"In doubt: {describe(item)}"]
        if resume:
            lines.append(f"If it did: {resume('--answer', f'{item.id}=RESULT')}")
            lines.append(f"If it did not: {resume('--retry', item.id)}")
    return "\n".join(lines)


def decide(item: Pending) -> Decision:
    """Prompt for a decision. No key is a default, so a stray Enter decides nothing."""
    _forget_typing()
    output.write(f"\n{describe(item)}")
    if item.kind == "question":
        return Answer(_insist("Answer: "))
    if item.kind == "approval":
        prompt = f"Allow {label(item.tool or '')}? [y]es, [n]o: "
        if _choose(prompt, "yes", "no") == "yes":
            return Allow()
    else:
        output.write(EXEMPT)
        prompt = "[r]etry it, [a]nswer with its result, or [d]eny it: "
        choice = _choose(prompt, "retry", "answer", "deny")
        if choice != "deny":
            return Retry() if choice == "retry" else Answer(_insist("Result: "))
    return Deny(read_line("Note for the agent (optional): "))


def read_line(prompt: str) -> str:
    """A line typed at the terminal. Raises `EOFError` on Ctrl-D."""
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it gives `input` editing and history.
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        output.write("")
        raise


def _insist(prompt: str) -> str:
    while not (typed := read_line(prompt)):
        pass
    return typed


def _choose(prompt: str, *words: str) -> str:
    while True:
        typed = read_line(prompt).lower()
        for word in words:
            if typed in (word, word[0]):
                return word


def _forget_typing() -> None:
    """What was typed before the item could be seen is no decision on it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
