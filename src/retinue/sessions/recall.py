"""What an agent may recall from its user's other sessions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from retinue.kernel import Message, SessionLog, StoreError
from retinue.sessions.store import Header, Selection, Store
from retinue.sessions.terms import MAX_TEXT, query_terms, spoken, terms_in

SESSIONS = 5
MATCHES = 3  # The matching messages of one session. Each comes with the message that follows.
EXCERPT = 600  # Characters.
MAX_TERMS = 24
LATEST = 200  # How many sessions are considered for each term.


async def recall(store: Store, current: Header, query: str) -> list[dict[str, Any]]:
    """Excerpts of the sessions that match best. Any term may match, and a rare one counts more."""

    async def having(*terms: str) -> list[Header]:
        selection = Selection(terms=terms, newest_first=True)
        found = await store.headers(
            current.app_name, user_id=current.user_id, limit=LATEST, selection=selection
        )
        return [header for header in found if header.uid != current.uid]

    terms = sorted(query_terms(query), key=lambda term: (-len(term), term))[:MAX_TERMS]
    weights: dict[str, float] = {}
    scores: dict[Header, float] = defaultdict(float)
    for term in terms:
        for header in (found := await having(term)):
            weights[term] = 1 / len(found)
            scores[header] += weights[term]
    for header in await having(*terms) if terms[1:] else ():  # It may be older than the `LATEST`.
        scores[header] = len(terms)
    ranked = sorted(scores, key=lambda one: (scores[one], one.last_update_time), reverse=True)
    recalled: dict[str, dict[str, Any]] = {}
    for header in ranked[:SESSIONS]:
        if excerpts := _excerpts(await _conversation(store, header), weights):
            day = datetime.fromtimestamp(header.last_update_time, UTC).date().isoformat()
            recalled[header.id] = {"session_id": header.id, "date": day, "messages": excerpts}
    return list(recalled.values())


async def _conversation(store: Store, header: Header) -> list[Message]:
    rows = await store.rows(header)
    try:
        journal = await SessionLog(rows or (), header.id).journal()
    except StoreError:  # A damaged session must not hide the others.
        return []
    return spoken(journal.outcome()[1])


def _excerpts(messages: list[Message], weights: Mapping[str, float]) -> list[dict[str, str]]:
    def score(message: Message) -> float:
        return sum(weights[term] for term in sorted(terms_in([message]) & weights.keys()))

    def excerpt(message: Message) -> dict[str, str]:
        text = message.text
        starts = range(0, min(len(text), MAX_TEXT), EXCERPT // 2) if len(text) > EXCERPT else [0]
        start = max(starts, key=lambda at: score(message.replace(text=text[at : at + EXCERPT])))
        before, after = "…" * bool(start), "…" * (start + EXCERPT < len(text))
        return {"role": message.role, "text": before + text[start : start + EXCERPT] + after}

    best = sorted((score(message), number) for number, message in enumerate(messages))[-MATCHES:]
    shown = {number + step for matched, number in best if matched for step in (0, 1)}
    return [excerpt(message) for number, message in enumerate(messages) if number in shown]
