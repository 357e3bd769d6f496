"""The commit that ends a run: it publishes shared keys, and erases what must not be kept."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from retinue._util.semaphore import SharedSemaphore
from retinue.kernel import SharedChanges, erase_temp, published
from retinue.sessions.store import Batch, Lease, SharedChanged, Store

_contenders = SharedSemaphore()


class Ending:
    """What goes with the next commit. `temp_rows` are those of the run, if it wrote such a key.

    With an `outcome`, one conflict keeps every key from being published. Given the conflicts, it
    makes the rows of the commit, so that they say so.
    """

    def __init__(self, changes: SharedChanges, temp_rows: range = range(0)) -> None:
        self.changes = changes
        self.temp_rows = temp_rows
        self.outcome: Callable[[Batch, list[str]], Batch] | None = None
        self.conflicts: list[str] = []
        self.rewrite: dict[int, Any] = {}  # Rows by their number, of this commit or earlier ones.
        self.missed_items = False  # What `Store.append` said.

    async def commit(
        self, store: Store, lease: Lease, batch: Batch, first_row: int, stored: Mapping[str, bytes]
    ) -> Mapping[str, bytes]:
        """Store `batch`, which begins at `first_row`. Returns the shared keys as they then are."""
        if self.rewrite:
            batch = batch.replace(
                rows=[self.rewrite.get(n, row) for n, row in enumerate(batch.rows, first_row)],
                rewrite={n: row for n, row in self.rewrite.items() if n < first_row},
            )
        if self.temp_rows:
            batch = await self._without_temp(store, lease, batch, first_row)
        try:
            return await self._try(store, lease, batch, stored)
        except SharedChanged:
            pass
        # Only one of those who try at once can win, so the losers of this process take turns.
        header = lease.header
        user = "" if any(key.startswith("app:") for key in self.changes) else header.user_id
        async with _contenders.slot((os.getpid(), store.location, header.app_name, user)):
            while True:
                try:
                    stored = await store.shared(header.app_name, header.user_id)
                    return await self._try(store, lease, batch, stored)
                except SharedChanged:
                    continue

    async def _try(
        self, store: Store, lease: Lease, batch: Batch, stored: Mapping[str, bytes]
    ) -> Mapping[str, bytes]:
        values, self.conflicts = published(self.changes, stored)
        if self.outcome:
            batch, values = self.outcome(batch, self.conflicts), {} if self.conflicts else values
        expect = {key: stored.get(key) for key in values}
        self.missed_items = await store.append(lease, batch.replace(publish=values, expect=expect))
        return {**stored, **values}

    async def _without_temp(self, store: Store, lease: Lease, batch: Batch, first: int) -> Batch:
        span = self.temp_rows
        earlier = await store.rows(lease.header, span.start) if span.start < first else ()
        rewrite: dict[int, Any] = dict(batch.rewrite)
        for number, stored in zip(span, earlier or (), strict=False):
            row = rewrite.get(number, stored)
            if (erased := erase_temp(row)) is not row:
                rewrite[number] = erased
        rows = [erase_temp(row) if n in span else row for n, row in enumerate(batch.rows, first)]
        return batch.replace(rows=rows, rewrite=rewrite)
