"""Which jobs of a dataset lack a replay, and which replays are of jobs that have changed."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow.compute as pc

from hta_replay.archive.ledger import Ledger, place_of
from hta_replay.archive.settings import Settings, hashes, trace_id
from hta_replay.archive.shelf import Shelf
from hta_replay.archive.sources import Sources
from hta_replay.archive.tasks import Job, Task
from hta_replay.trace.stored import TraceFile


class Jobs:
    """Those of the dataset as it stands."""

    def __init__(self, traces: Shelf) -> None:
        self._names = lru_cache(maxsize=4)(lambda number: traces.read(number, ["job"])["job"])
        pieces = [np.zeros((5, 0), dtype=np.int64)]
        for number in traces.numbers:
            rows = traces.read(number, ["trace_id", "fingerprint", "job", "status"])
            own = [rows["trace_id"], rows["fingerprint"], hashes(rows["job"])]
            own += [np.full(len(rows), number), np.arange(len(rows))]
            pieces.append(np.array(own)[:, pc.equal(rows["status"], "ok").to_numpy()])
        columns = np.concatenate(pieces, axis=1)
        self._keys, self._fingerprints, names, self._part, self._row = columns[
            :, np.argsort(columns[0])
        ]
        self.ids, self._job, self._sizes = np.unique(names, return_inverse=True, return_counts=True)
        np.add.at(self.ids, self._job, self._fingerprints)  # wraps around, as a hash may
        self.incomplete = 0

    def tasks(
        self, sources: Sources, settings: Settings, replayed: Ledger, retry_failed: bool
    ) -> Iterator[Task]:
        """Lists the sources again, since only a listing can fetch what is in a compressed tar."""
        finished = replayed.keys[~replayed.failed] if retry_failed else replayed.keys
        waiting = ~np.isin(self.ids, finished)
        awaited = waiting[self._job]
        gathered: dict[int, list[TraceFile]] = defaultdict(list)

        def wanted(file: TraceFile) -> bool:
            place = self._place(file)
            is_current = place >= 0 and self._fingerprints[place] == settings.fingerprint(file)
            if is_wanted := bool(is_current and awaited[place]):
                awaited[place] = False
            return is_wanted

        for file in sources.files(wanted) if waiting.any() else ():
            place = self._place(file)
            gathered[job := int(self._job[place])].append(file)
            if len(gathered[job]) == self._sizes[job]:
                name = self._names(int(self._part[place]))[int(self._row[place])].as_py()
                yield Task([Job(int(self.ids[job]), name, gathered.pop(job))], settings)
        self.incomplete = len(gathered)

    def _place(self, file: TraceFile) -> int:
        place = place_of(self._keys, trace_id(file))
        return -1 if place is None else place
