"""One run of `batch`, stage by stage, and its counts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hta_replay.archive.dispatch import Dispatcher
from hta_replay.archive.ledger import Ledger
from hta_replay.archive.progress import Progress
from hta_replay.archive.replays import Jobs
from hta_replay.archive.settings import Settings, trace_id
from hta_replay.archive.shelf import Rows, Shelf
from hta_replay.archive.sources import Sources
from hta_replay.archive.tasks import Task
from hta_replay.trace.stored import TraceFile

_MOST_FILES = 32
_MOST_JSON_BYTES = 16 << 20
_USUAL_COMPRESSION = 15
_MOST_FAILURES_SHOWN = 10


@dataclass
class Run:
    sources: Sources
    settings: Settings
    dispatcher: Dispatcher
    retry_failed: bool
    progress: bool
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[dict[str, Any]] = field(default_factory=list)

    def analyze(self, traces: Shelf, prune: bool) -> None:
        ledger = Ledger(traces)

        def save(rows: Sequence[Rows]) -> None:
            self._save(rows, traces, ledger, ok="analyzed", failed="failed")

        tasks = self._tasks(self.sources.files(lambda file: self._is_due(file, ledger)))
        self.dispatcher.run(tasks, save, Progress("traces", "traces", self.progress))
        unlisted = ledger.unlisted()
        # A folder that could not be listed is no reason to forget its traces.
        if prune and not self.sources.faults:
            traces.change([], unlisted)
        outcome = "removed" if prune and not self.sources.faults else "unlisted"
        self.counts[outcome] = sum(map(len, unlisted.values()))

    def update_replays(self, traces: Shelf, replays: Shelf, replay: bool) -> None:
        """Those of changed jobs go, whether or not new ones are asked for."""
        if not replay and not replays.numbers:
            return
        jobs, ledger = Jobs(traces), Ledger(replays)
        is_current = np.isin(ledger.keys, jobs.ids)
        replays.change([], ledger.by_part(ledger.keys[~is_current]))
        if not replay:
            return

        def save(rows: Sequence[Rows]) -> None:
            self._save(rows, replays, ledger, ok="replayed", failed="replays_failed")

        tasks = jobs.tasks(self.sources, self.settings, ledger, self.retry_failed)
        self.dispatcher.run(tasks, save, Progress("replays", "jobs", self.progress))
        self.counts["incomplete"] = jobs.incomplete
        if not self.retry_failed:
            self.counts["failed_earlier"] += int(ledger.failed[is_current].sum())

    def _is_due(self, file: TraceFile, ledger: Ledger) -> bool:
        if not ledger.list_once(key := trace_id(file)):
            self.counts["repeated"] += 1
            return False
        place = ledger.find(key)
        if place is None or ledger.fingerprint[place] != self.settings.fingerprint(file):
            return True
        if ledger.failed[place] and self.retry_failed:
            return True
        self.counts["skipped"] += 1
        self.counts["failed_earlier"] += int(ledger.failed[place])
        return False

    def _tasks(self, files: Iterator[TraceFile]) -> Iterator[Task]:
        items: list[TraceFile] = []
        total = 0
        for file in files:
            size = (file.size or 0) * (1 if file.path.suffix == ".json" else _USUAL_COMPRESSION)
            if items and (len(items) == _MOST_FILES or total + size > _MOST_JSON_BYTES):
                yield Task(items, self.settings)
                items, total = [], 0
            items.append(file)
            total += size
        if items:
            yield Task(items, self.settings)

    def _save(
        self, rows: Sequence[Rows], shelf: Shelf, ledger: Ledger, ok: str, failed: str
    ) -> None:
        heads = pa.concat_tables(own[shelf.head] for own in rows)
        shelf.change(rows, ledger.by_part(heads[shelf.key].to_numpy()))
        failures = heads.filter(pc.equal(heads["status"], "failed"))
        self.counts[ok] += len(heads) - len(failures)
        self.counts[failed] += len(failures)
        shown = failures[: _MOST_FAILURES_SHOWN - len(self.failures)]
        self.failures += [
            {"path": row.get("path", row["job"]), "cause": row["cause"], "error": row["error"]}
            for row in shown.to_pylist()
        ]
