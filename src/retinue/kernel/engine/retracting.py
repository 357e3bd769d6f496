"""What a live run does when a filter has replaced or blocked a message or a reply."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.run import RunContext
from retinue.kernel.journal.records import Write
from retinue.kernel.journal.retraction import Retraction, amendments, drafts_of, forms_of, survives
from retinue.kernel.journal.run_log import WITHHELD
from retinue.kernel.state import State
from retinue.kernel.types.events import TextDelta
from retinue.kernel.types.frozen import refreeze
from retinue.kernel.types.jsonable import fix_surrogates
from retinue.kernel.types.messages import Reply


def retract_message(frame: Frame, judged: str, new: str | None) -> None:
    """Put `new` in place of the message that `frame` answers. None stands for a blocked one."""
    run, frames = frame.run, list(frame.upwards())
    olds = {judged, frame.message.text}  # A filter further out may have changed the message.
    if not any(each.private for each in frames):
        olds.add(run.log.start.message)
    retraction = Retraction(
        texts=dict.fromkeys(olds, WITHHELD if new is None else new),
        by_user=True,
        drops_media=new is None,
    )
    amend(run, retraction, "", checks_under=frame.key)
    if frame.fork:
        run.retractions.append(retraction)
    for each in frames:
        for index, message in enumerate(each.messages):
            if (kept := retraction.apply(message)) is not message:
                each.messages[index] = kept
                for answering in frames:  # A frame finds its message in the list by identity.
                    answering.message = kept if answering.message is message else answering.message
        _retract_writes(each, retraction)


def retract_from_checks(frame: Frame, old: str, new: str) -> None:
    """Put `new` in place of `old` wherever the guards' checks below `frame` have recorded it."""
    amend(frame.run, Retraction(texts={old: new}, by_user=True), frame.key, checks_under=frame.key)


def retract_replies(frame: Frame, start: int, olds: Sequence[Reply], new: str | None) -> None:
    """Put `new` in place of the replies `olds`, innermost first, of the agent at `frame`.

    What it has said begins at message number `start`. With None for `new`, all of that goes.
    """
    said = [m.text for m in frame.messages[start:] if m.role == "assistant" and m.text]
    kept = fix_surrogates(new or "")
    gone = [text for reply in olds for text in forms_of(reply) if text and text != kept]
    if new is None:
        drafts = set(said)
    else:
        latest = [] if kept in said else [text for text in gone if text in said][-1:]
        drafts = {*drafts_of(said, gone, kept), *gone}.difference(latest).intersection(said)
    if not (gone or drafts):
        return
    # A reply may gather what several agents said, and each part may be under a key of its own.
    parts = [text for text in drafts if new is None or any(text in old for old in gone)]
    texts = dict.fromkeys(parts, "") | dict.fromkeys(gone, kept)
    retraction = Retraction(
        texts={text: texts[text] for text in sorted(texts, key=len, reverse=True)},
        drafts=drafts,
        output_keys=frame.run.settings.output_keys,
        erased=new is None or not all(survives(text, kept) for text in gone),
    )
    if not retraction.erased:
        retraction.output_keys = ()
    amend(frame.run, retraction, frame.key, checks_under=frame.key)
    frame.messages[start:] = map(retraction.apply, frame.messages[start:])
    _retract_writes(frame, retraction)


def retract_remark(frame: Frame, start: int, old: str, new: str) -> None:
    """Put `new` in place of `old`, which was said under `frame` on the way to its reply."""
    run = frame.run
    retraction = Retraction(texts={old: new}, output_keys=run.settings.output_keys)
    amend(run, retraction, frame.key, checks_under=frame.key)
    frame.messages[start:] = map(retraction.apply, frame.messages[start:])
    _retract_writes(frame, retraction)
    held = run.holds[frame.key]
    deltas: dict[str, list[TextDelta]] = {}
    for event in held:
        if isinstance(event, TextDelta):
            deltas.setdefault(event.key, []).append(event)
    firsts = {key: own[0] for key, own in deltas.items() if old in "".join(d.text for d in own)}
    held[:] = [
        structs.replace(event, text=new) if event.key in firsts else event
        for event in held
        if event.key not in firsts or (new and event is firsts[event.key])
    ]


def amend(run: RunContext, retraction: Retraction, under: str, checks_under: str | None) -> None:
    for amendment in amendments(run.log, retraction, under, checks_under):
        run.record(amendment)


def _retract_writes(frame: Frame, retraction: Retraction) -> None:
    """Amend what `frame` has not recorded yet, and the state that it has made."""
    frame.changes[:] = map(retraction.apply, frame.changes)
    state, keys = frame.state, set()
    for index in range(frame.first_write, len(state.changes)):
        write: Write = state.changes[index]
        if (kept := retraction.apply(write)) is not write:
            state.changes[index] = kept
            keys.add(write.key)
    for key in keys.intersection(state.values):
        state.put(key, refreeze(retraction.in_state(key, state.values[key])))
    State(frame).refresh(keys.intersection(frame.reads))
