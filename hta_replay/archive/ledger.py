"""What a dataset has of each trace or job, in 22 bytes each, and what this run has listed."""

import numpy as np
import pyarrow.compute as pc

from hta_replay.archive.shelf import Shelf
from hta_replay.arrays import Flags, Ints

_NEWEST_KEYS = 50_000


class Ledger:
    """The dataset as it was when the run began."""

    def __init__(self, shelf: Shelf) -> None:
        columns = [np.zeros(0, dtype) for dtype in (np.int64, np.int64, bool, np.int32)]
        stamp = "fingerprint" if shelf.head == "traces" else shelf.key  # a job's key is one
        pieces = [[column] for column in columns]
        for number in shelf.numbers:
            rows = shelf.read(number, list({shelf.key, stamp, "status"}))
            pieces[0].append(rows[shelf.key].to_numpy())
            pieces[1].append(rows[stamp].to_numpy())
            pieces[2].append(pc.equal(rows["status"], "failed").to_numpy())
            pieces[3].append(np.full(len(rows), number, np.int32))
        order = np.argsort(np.concatenate(pieces[0]))
        self.keys, self.fingerprint, self.failed, self._part = (
            np.concatenate(pieces.pop(0))[order] for _ in columns
        )
        self._listed = np.zeros(len(order), dtype=bool)
        self._new = _KeySet()

    def find(self, key: int) -> int | None:
        return place_of(self.keys, key)

    def list_once(self, key: int) -> bool:
        """False if this run has listed the trace before."""
        if (place := self.find(key)) is None:
            return self._new.add(key)
        is_first, self._listed[place] = not self._listed[place], True
        return is_first

    def by_part(self, keys: Ints) -> dict[int, Ints]:
        """Those of `keys` that have rows."""
        places = np.searchsorted(self.keys, keys)
        inside = places < len(self.keys)
        return self._by_part(places[inside][self.keys[places[inside]] == keys[inside]])

    def unlisted(self) -> dict[int, Ints]:
        return self._by_part(~self._listed)

    def _by_part(self, which: Ints | Flags) -> dict[int, Ints]:
        order = np.argsort(self._part[which])
        numbers, firsts = np.unique(self._part[which][order], return_index=True)
        return dict(
            zip(numbers.tolist(), np.split(self.keys[which][order], firsts)[1:], strict=True)
        )


class _KeySet:
    """Eight bytes a key: sorted arrays, each over twice as long as the next."""

    def __init__(self) -> None:
        self._newest: set[int] = set()
        self._older: list[Ints] = []

    def add(self, key: int) -> bool:
        if key in self._newest or any(place_of(keys, key) is not None for keys in self._older):
            return False
        self._newest.add(key)
        if len(self._newest) >= _NEWEST_KEYS:
            keys = np.fromiter(self._newest, np.int64)
            while self._older and len(self._older[-1]) <= 2 * len(keys):
                keys = np.append(self._older.pop(), keys)
            keys.sort(kind="stable")
            self._older.append(keys)
            self._newest.clear()
        return True


def place_of(keys: Ints, key: int) -> int | None:
    place = int(keys.searchsorted(key))
    return place if place < len(keys) and keys[place] == key else None
