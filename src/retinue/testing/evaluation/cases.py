"""The files of an evaluation: cases in, and JUnit's XML out."""

from __future__ import annotations

import os
from typing import Any
from xml.etree import ElementTree

import msgspec

from retinue.analysis.messages import inert
from retinue.kernel import UsageError
from retinue.testing.evaluation.reports import Case, EvalReport
from retinue.testing.files import File, parse_json, parse_yaml, read_text


def load_cases(path: File) -> list[Case]:
    """The cases in JSON lines, or in a list in JSON or YAML."""
    text, place = read_text(path, "cases").strip(), "The cases"
    try:
        if text.startswith("{"):
            entries: Any = []
            for number, line in enumerate(text.split("\n"), 1):
                place = f"Line {number}"
                entries += [parse_json(line)] if line.strip() else []
        elif not isinstance(entries := parse_yaml(text), list):
            raise UsageError("It must be a list, or have one case on each line.")
        cases = []
        for number, entry in enumerate(entries, 1):
            place = f"Case {number}"
            cases.append(msgspec.convert(_spelled_out(entry), Case))
        return cases
    except ValueError as error:
        raise UsageError(f"{place} in {os.fspath(path)!r} cannot be read. {error}") from None


def _spelled_out(entry: Any) -> Any:
    """`entry` with texts in place of numbers, and whole calls in place of names."""
    if not isinstance(entry, dict):
        return entry
    entry, expect = dict(entry), entry.get("expect", [])
    entry["expect"] = [_text(each) for each in (expect if isinstance(expect, list) else [expect])]
    if "id" in entry:
        entry["id"] = _text(entry["id"])
    if isinstance(effects := entry.get("effects"), list):
        entry["effects"] = [{"name": e} if isinstance(e, str) else e for e in effects]
        if any(isinstance(e, dict) and e.keys() - {"name", "arguments"} for e in effects):
            raise UsageError('An effect is a name, or {"name": ..., "arguments": {...}}.')
    return entry


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def as_junit(report: EvalReport) -> str:
    """A test for each trial. One that was not scored is an error, and not a failure."""
    errors, trials = sum(report.errors.values()), report.trials
    failures = sum(not trial.passed for trial in trials) - errors
    counts = {"tests": str(len(trials)), "failures": str(failures), "errors": str(errors)}
    suites = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(suites, "testsuite", counts, name=report.agent)
    for trial in trials:
        name = inert(f"{trial.case.id}[{trial.index}]")
        test = ElementTree.SubElement(suite, "testcase", classname=report.agent, name=name)
        if not trial.passed:
            kind = "error" if trial.error else "failure"
            ElementTree.SubElement(test, kind, message=inert(trial.reason))
        ElementTree.SubElement(test, "system-out").text = f"Session {trial.session_id}"
    return ElementTree.tostring(suites, "unicode") + "\n"
