"""Keep a pool busy, narrow each fault down to one trace, and save the rows every few seconds."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

from hta_replay.archive.feed import Feed
from hta_replay.archive.pools import Pending, Pool
from hta_replay.archive.progress import Progress
from hta_replay.archive.sandbox import Broke, Order
from hta_replay.archive.shelf import Rows
from hta_replay.archive.tasks import Done, Job, Task, failure_rows

_SAVE_SECONDS = 5.0
_SAVE_BYTES = 64 << 20
_TASKS_A_SLOT = 4
_STALL_SECONDS = 4.0  # then a trace gets a task of its own, and its companions go on without it
_COMPILE_SECONDS = 300.0


@dataclass(frozen=True)
class Dispatcher:
    pool: Pool
    timeout_s: float
    memory_bytes: float | None

    def run(
        self, tasks: Iterator[Task], save: Callable[[Sequence[Rows]], None], progress: Progress
    ) -> None:
        unsaved = _Unsaved(save)
        try:
            with closing(Feed(tasks)) as feed, closing(progress):
                for rows in self._results(feed):
                    unsaved.add(rows)
                    progress.show(rows, feed, self.pool.slots())
        finally:
            unsaved.save()

    def _results(self, feed: Feed) -> Iterator[Rows]:
        """Also empty ones, several a second."""
        again: deque[Task] = deque()
        in_flight: dict[Pending, Task] = {}
        finished: SimpleQueue[Pending] = SimpleQueue()
        while again or in_flight or not feed.is_spent():
            most = _TASKS_A_SLOT * self.pool.slots()
            while len(in_flight) < most and (task := again.popleft() if again else feed.take()):
                future = self.pool.submit(self._order(task))
                in_flight[future] = task
                future.add_done_callback(finished.put)
            rows: Rows = {}
            with suppress(Empty):
                future = finished.get(timeout=0.05)
                rows, left = _settle(in_flight.pop(future), self.pool.outcome(future))
                again += left
            yield rows

    def _order(self, task: Task) -> Order:
        patience_s = self.timeout_s if len(task.items) == 1 else min(self.timeout_s, _STALL_SECONDS)
        if isinstance(job := task.items[0], Job):
            patience_s = self.timeout_s * len(job.files) + _COMPILE_SECONDS
        return Order(pickle.dumps(task), patience_s, self.memory_bytes, task.settings.version)


def _settle(task: Task, outcome: bytes | Broke) -> tuple[Rows, list[Task]]:
    """The rows that came of a task, and what is left to do."""
    items: list[Any] = task.items
    if isinstance(outcome, bytes):
        done: Done = pickle.loads(outcome)
        return done.rows, [replace(task, items=items[done.items :])][: len(items) - done.items]
    # A worker can die of what it did before, or of its neighbours, so a trace gets two tries.
    died = outcome.cause in ("crash", "out_of_memory")
    if len(items) > 1:
        if (at := outcome.item) is None:
            return {}, [replace(task, items=[item]) for item in items]
        suspect = replace(task, items=[items[at]], crashes=int(died))
        return {}, [replace(task, items=items[:at] + items[at + 1 :]), suspect]
    if died and not task.crashes:
        return {}, [replace(task, crashes=1)]
    return failure_rows(items[0], task.settings, outcome.cause, outcome.error), []


class _Unsaved:
    def __init__(self, save: Callable[[Sequence[Rows]], None]) -> None:
        self._save = save
        self._rows: list[Rows] = []
        self._bytes, self._due = 0, time.monotonic() + _SAVE_SECONDS

    def add(self, rows: Rows) -> None:
        if rows:
            self._rows.append(rows)
            self._bytes += sum(table.nbytes for table in rows.values())
        if self._bytes > _SAVE_BYTES or time.monotonic() > self._due:
            self.save()

    def save(self) -> None:
        """Rows whose saving was cut short are not tried again: they may have arrived."""
        rows, self._rows = self._rows, []
        self._bytes, self._due = 0, time.monotonic() + _SAVE_SECONDS
        if rows:
            self._save(rows)
