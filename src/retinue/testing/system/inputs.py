"""What a system test reads: its crew and its recording."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from retinue.kernel import BaseAgent, StoreError, UsageError, choices
from retinue.sessions import export
from retinue.testing.files import File, parse_json, parse_yaml, read_text
from retinue.testing.foreign.functions import tool_name
from retinue.testing.function.steps import recording_of_steps
from retinue.testing.replay.effects import StandIns, checked_stand_ins
from retinue.testing.replay.recording import Recording, recording_of
from retinue.testing.system.personas import Persona

Crew = dict[str, Persona | BaseAgent]
FIELDS = ("facts", "script", "default", "prompt_has")
_SPEC = re.compile(r"[\w./\\-]+:[A-Za-z_][\w.]*")
REMARKS = ("name", "goal", "expected")  # Fields for whoever reads the file, which change nothing.


def load_recording(source: Recording | File | None) -> Recording:
    """Read an exported session, or a plain function's steps in schema 1.0.0."""
    if source is None or isinstance(source, Recording):
        return source or Recording()
    text = read_text(source, "recording")
    try:
        if re.match(r'\s*\{(?=.*"checksum").*"retinue"', text):
            return recording_of(export.read(text))
        return recording_of_steps(parse_json(text))
    except (StoreError, ValueError, LookupError, TypeError) as error:
        fix = " Or record it again." if isinstance(error, StoreError) else ""
        raise UsageError(f"Cannot use the recording {os.fspath(source)!r}. {error}{fix}") from None


def load_tools(given: Any, *, for_agent: bool) -> tuple[list[str], StandIns]:
    """The functions that a test records, each as "module:name", and its stand-ins by name."""
    if isinstance(given, str | list | tuple):
        given = dict.fromkeys([given] if isinstance(given, str) else given)
    if for_agent or not isinstance(given, Mapping):
        return [], checked_stand_ins(given)
    # A step's name may hold a colon too, but seldom between two identifiers.
    specs = [name for name, fn in given.items() if fn is None or _SPEC.fullmatch(str(name))]
    stand_ins = {tool_name(n) if n in specs else n: fn for n, fn in given.items() if fn is not None}
    return specs, checked_stand_ins(stand_ins)


def load_crew(source: Mapping[str, Any] | File | None) -> Crew:
    """The crew in a JSON or YAML file or a dict: `{name: persona}`, or that as "counterparties".

    In a dict, a value may also be a `Persona`, or a real agent for a function to delegate to.
    """
    if not isinstance(source, str | os.PathLike):
        return _crew({} if source is None else source)
    text, name = read_text(source, "crew file"), os.fspath(source)
    suffix = os.path.splitext(name)[1].lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip()[:1] == "{")
    try:
        return _crew(parse_json(text) if is_json else parse_yaml(text))
    except UsageError as error:
        raise UsageError(f"Cannot use the crew file {name!r}. {error}") from None


def _crew(data: Any) -> Crew:
    if isinstance(data, Mapping):
        data = data.get("counterparties", data)
    if not isinstance(data, Mapping):
        raise UsageError(
            'A crew maps names to personas, as in {"writer": {"default": "a draft"}}, '
            f"and this is {data!r:.60}."
        )
    return {str(name): _member(str(name), value) for name, value in data.items()}


def _member(name: str, value: Any) -> Persona | BaseAgent:
    if not (name.strip() and name.isprintable()):
        raise UsageError(f"{name!r:.80} cannot name a persona. Use one short line of text.")
    if isinstance(value, Persona | BaseAgent):
        return value
    if not isinstance(value, Mapping | None):
        raise UsageError(
            f'The persona {name!r} is {value!r:.60}. Give its fields, as in {{"default": "..."}}.'
        )
    fields = value or {}
    for field in fields:
        if field not in FIELDS + REMARKS:
            raise UsageError(
                f"The persona {name!r} has no field {field!r}. {choices(field, FIELDS + REMARKS)}"
            )
    try:
        return Persona(**{field: fields[field] for field in FIELDS if field in fields})
    except UsageError as error:
        raise UsageError(f"In the persona {name!r}: {error}") from None
