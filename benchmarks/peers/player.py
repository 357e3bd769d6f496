"""Plays the user's side against one entry, in that entry's own Python, and prints its CPU time.

An entry has `agent(script, url, db)`, an async context manager. That gives `reply(session, text)`,
which yields the text of the answer as it streams.
"""

import asyncio
import importlib
import json
import socket
import sys
import time

from .script import WARM_UP, Script, owed

AT_ONCE = 50


async def play(reply, conversations, prefix):
    waiting = iter(enumerate(conversations))

    async def user():
        for number, turns in waiting:
            for turn in turns:
                owed.set([call for each in turn.replies for call in each.calls])
                heard = [text async for text in reply(f"{prefix}{number}", turn.message)]
                if "".join(heard) != "".join(each.text for each in turn.replies):
                    raise RuntimeError(f"Conversation {number} streamed other text: {heard}")
                if owed.get():
                    raise RuntimeError(f"Conversation {number} did not make {owed.get()}")

    await asyncio.gather(*(user() for _ in range(AT_ONCE)))


def resolve_only_loopback(resolve):
    def checked(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(f"A benchmark has no business with {host}.")
        return resolve(host, *args, **kwargs)

    return checked


async def main(name, recorded, url, db):
    script = Script(recorded)
    entry = importlib.import_module(f".entries.{name}", __package__)
    async with entry.agent(script, url, db) as reply:
        await play(reply, script.conversations[:WARM_UP], "warm")
        print(json.dumps("ready"), flush=True)
        await asyncio.to_thread(sys.stdin.readline)  # Meanwhile the database is measured.
        began = time.process_time()
        await play(reply, script.conversations, "timed")
        return time.process_time() - began


if __name__ == "__main__":
    socket.getaddrinfo = resolve_only_loopback(socket.getaddrinfo)
    print(asyncio.run(main(**json.loads(input()))))
