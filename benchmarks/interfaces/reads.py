"""Reading part of a session, a page of many sessions, or a session whole."""

import asyncio
import random

from retinue import Runner, SessionService, testing
from retinue.analysis import diff

from .desk import desk, numbers, said
from .measuring import Group, expect
from .served import DESK, PAUSED, LongSession, ManySessions

INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
rng = random.Random(0)


async def first_result(at):
    service = SessionService(at.db)
    await Runner(desk, session_service=service).result(at.id)
    await service.close()


async def page(at, path, key, **query):
    expect(len((await at.get(path, limit=PAUSED, **query)).json()[key]) > 0, True)


def studio(at, view, **query):
    return at.get(f"/api/studio/{view}", id=at.id, run=at.runs[-1], **query)


PARTS = {
    "Latest result, Python": lambda at: at.runner.result(at.id),
    "Any result, Python": lambda at: at.runner.result(at.id, rng.choice(at.runs)),
    "Any result, HTTP": lambda at: at.get(f"/api/sessions/{at.id}/runs/{rng.choice(at.runs)}"),
    "First result that a process reads": first_result,
    "Events after a cursor, HTTP": lambda at: at.get(
        f"/api/sessions/{at.id}/events", after=at.last_event - 1
    ),
    "A page of one context's tasks, A2A": lambda at: at.a2a(
        "ListTasks", contextId=at.id, pageSize=5
    ),
    "Latest turn of the chat, Studio": lambda at: studio(at, "chat", first=at.n - 1),
    "A run's tree, Studio": lambda at: studio(at, "tree"),
    "A run's diagram, Studio": lambda at: studio(at, "system", agent="desk"),
}
# Each of these sends or prints the whole conversation, or begins a process that must read it.
LONG = {
    "A model call's request, Studio": lambda at: studio(at, "step", key="0.0"),
    "Two runs compared, Studio": lambda at: at.get("/api/studio/compare", a=at.id, b=at.id),
    "The whole session, HTTP": lambda at: at.get(f"/api/sessions/{at.id}"),
    "`retinue sessions show`": lambda at: at.cli("sessions", "show", at.id),
    "`retinue run`": lambda at: at.cli("run", DESK, said(), "--session", at.id),
}
PAGES = {
    "A page of sessions, Python": lambda at: at.service.list_sessions(limit=PAUSED),
    "A page of sessions, HTTP": lambda at: page(at, "/api/sessions", "sessions"),
    "A page of sessions, Studio": lambda at: page(at, "/api/studio/sessions", "sessions"),
    "A page of failed sessions, HTTP": lambda at: page(
        at, "/api/sessions", "sessions", status="failed"
    ),
    "A page of a search, HTTP": lambda at: page(at, "/api/sessions", "sessions", query="booking"),
    "A page of approvals, Python": lambda at: at.service.list_pending(limit=PAUSED),
    "A page of approvals, HTTP": lambda at: page(at, "/api/pending", "sessions"),
    "A page of approvals, Studio": lambda at: page(at, "/api/studio/inbox", "rows"),
    "A page of tasks, A2A": lambda at: at.a2a("ListTasks", pageSize=PAUSED),
    "A page of paused tasks, A2A": lambda at: at.a2a(
        "ListTasks", INPUT_REQUIRED, pageSize=PAUSED, status=INPUT_REQUIRED
    ),
}


class Exported(LongSession):
    """The session is also the text `export`, and the file `recording`."""

    async def fill(self):
        await super().fill()
        self.export = await self.service.export_session(session_id=self.id)
        self.recording = self.folder / f"{next(numbers)}.jsonl"
        self.recording.write_text(self.export, "utf-8")


async def fork(at):
    copy = await at.service.fork_session(session_id=at.id)
    await at.service.delete_session(session_id=copy.id)


async def backtest(at):
    report = await testing.backtest_async(desk, at.db)
    expect((report.steps, report.changes), (2 * at.n, []))


async def same(at):
    expect(await asyncio.to_thread(diff, at.export, at.export), None)


async def replay(at):
    report = await asyncio.to_thread(testing.run_multiagent, desk, recording=at.recording)
    report.assert_healthy()


FROM_STORE = {
    "Export": lambda at: at.service.export_session(session_id=at.id),
    "Fork": fork,
    "Backtest": backtest,
}
FROM_FILE = {"`diff`": same, "Replay": replay}

GROUPS = [
    Group(LongSession, (100, 1000), "turns", PARTS, calls=5),
    Group(LongSession, (100, 1000), "turns", LONG),
    Group(ManySessions, (200, 2000), "sessions", PAGES, calls=3),
    Group(Exported, (50, 500), "turns", FROM_STORE, weighed=True),
    Group(Exported, (50, 500), "turns", FROM_FILE, stored=False, weighed=True),
]
