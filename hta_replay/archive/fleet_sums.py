"""Sums by key over a stream of tables, in memory that grows with the keys and not with the rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LEAST_ROWS_TO_MERGE = 1 << 15
_SHARDS = 32


def summed(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    """A row for each key, with its first `row` and the sums of the other columns."""
    how = {n: "min" if n == "row" else "sum" for n in table.column_names if n not in keys}
    zero_if_empty = pc.ScalarAggregateOptions(min_count=0)
    groups = table.group_by(keys, use_threads=False)
    result = groups.aggregate([(name, function, zero_if_empty) for name, function in how.items()])
    result = result.select([*keys, *(f"{name}_{function}" for name, function in how.items())])
    return result.rename_columns([*keys, *how])


def largest(table: pa.Table, column: str, count: int) -> pa.Table:
    """In order. Of equal ones, those that come first in the dataset."""
    order = [(column, "descending"), ("row", "ascending")]
    return table.take(pc.select_k_unstable(table, count, order)) if len(table) else table


class Sums:
    def __init__(self, *keys: str) -> None:
        self._keys = keys
        self._tables: list[pa.Table] = []
        self._merged_rows = self._rows = 0

    def add(self, table: pa.Table) -> None:
        self._tables.append(table)
        self._rows += len(table)
        if self._rows > 3 * self._merged_rows + _LEAST_ROWS_TO_MERGE:
            self._tables = [self.pop()]
            self._merged_rows = self._rows = len(self._tables[0])

    def pop(self) -> pa.Table:
        tables, self._tables = self._tables, []
        return summed(pa.concat_tables(tables), self._keys)


class JobSums:
    """Millions of names would take more room than their sums, so a job's `key` is a 64-bit hash.

    Jobs are held in shards, as a merge needs several times the room of what it merges.
    """

    def __init__(self) -> None:
        self._shards = [Sums("key") for _ in range(_SHARDS)]

    def add(self, table: pa.Table) -> None:
        table = summed(table, ["job"])
        keys = job_keys(table["job"])
        table = table.drop_columns("job").add_column(0, "key", pa.array(keys))
        shard_of = (keys % _SHARDS).astype(np.uint8)
        order = np.argsort(shard_of, kind="stable")
        bounds = np.searchsorted(shard_of[order], np.arange(1, _SHARDS))
        for shard, rows in zip(self._shards, np.split(order, bounds), strict=True):
            shard.add(table.take(rows))

    def pop(self) -> Iterator[pa.Table]:
        return (shard.pop() for shard in self._shards)


def job_keys(names: pa.ChunkedArray) -> np.ndarray:
    return np.fromiter(map(hash, names.to_numpy()), np.int64, len(names))
