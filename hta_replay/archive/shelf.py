"""Tables whose rows belong to one key, a trace or a job, kept in numbered parts.

New rows join a part until it is full, so files are few however often they are saved.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hta_replay.archive.journal import Journal
from hta_replay.archive.location import HOW_TO_MEND
from hta_replay.archive.schema import TABLES, part_path
from hta_replay.arrays import Ints
from hta_replay.errors import InputError

Rows = dict[str, pa.Table]  # by table

# Every save writes one part again, which takes about a second at this size.
_FULL_BYTES = 32 << 20
_GROUP_ROWS = 1 << 17
_CODED = {"kernels": ("name",), "events": ("name", "input_dims", "input_types")}


class Shelf:
    def __init__(self, journal: Journal, tables: Sequence[str], optional: Sequence[str] = ()):
        """The first table has a row for each key. `optional` ones get files once they get rows."""
        self._journal, self._location = journal, journal.location
        self.head, self._optional = tables[0], optional
        self.key = TABLES[self.head].names[0]
        self._sizes = {table: self._location.parts(table) for table in (*optional, *tables[::-1])}
        self._open: int | None = None
        for table, sizes in self._sizes.items():
            for number in sizes.keys() - self.numbers:  # someone deleted that part of the head
                self._location.remove(part_path(table, number))
                del sizes[number]
            if table not in optional and (lost := self.numbers - sizes.keys()):
                raise InputError(
                    f"{self._location.label}/{part_path(table, min(lost))}: is missing. "
                    f"Put it back, or {HOW_TO_MEND}"
                )

    @property
    def numbers(self) -> list[int]:
        return list(self._sizes[self.head])

    def read(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        with self._location.faults("read"):
            return self._location.read_part(self.head, number, columns)

    def change(self, added: Sequence[Rows], removed: Mapping[int, Ints]) -> None:
        """`removed` has keys by part. They leave before any row arrives."""
        last = [self._part_with_room()] if added else []
        self._journal.replace(
            file
            for number in [*sorted(removed.keys() - last), *last]
            for file in self._rewritten(
                number, added if number in last else [], removed.get(number)
            )
        )

    def replace_heads(self, tables: Iterator[tuple[int, pa.Table]]) -> None:
        self._journal.replace(self._file(self.head, n, iter([table])) for n, table in tables)

    def _part_with_room(self) -> int:
        totals: Counter[int] = Counter()
        for sizes in self._sizes.values():
            totals.update(sizes)
        if self._open is None or totals[self._open] >= _FULL_BYTES:
            with_room = [number for number, size in totals.items() if size < _FULL_BYTES]
            self._open = min(with_room, key=totals.__getitem__, default=max(totals, default=-1) + 1)
        return self._open

    def _rewritten(
        self, number: int, added: Sequence[Rows], removed: Ints | None
    ) -> Iterator[tuple[str, memoryview]]:
        for table, sizes in self._sizes.items():
            new = [rows[table] for rows in added if table in rows]
            if number in sizes and (new or removed is not None):
                yield self._file(table, number, chain(self._kept(table, number, removed), new))
            elif number not in sizes and (new or table not in self._optional):
                yield self._file(table, number, iter(new))

    def _kept(self, table: str, number: int, removed: Ints | None) -> Iterator[pa.Table]:
        with self._location.open_part(table, number, _CODED.get(table, ())) as part:
            for group in range(part.num_row_groups):
                rows = part.read_row_group(group, use_threads=False)
                gone = removed is not None and np.isin(rows[self.key].to_numpy(), removed)
                yield rows.filter(np.logical_not(gone)) if np.any(gone) else rows

    def _file(self, table: str, number: int, pieces: Iterator[pa.Table]) -> tuple[str, memoryview]:
        schema, sink = schema_in_memory(table), pa.BufferOutputStream()
        # Without Arrow's schema in the file, coded columns read back as plain text.
        with pq.ParquetWriter(
            sink, schema, compression="zstd", store_schema=False, write_page_checksum=True
        ) as writer:
            group: list[pa.Table] = []
            for piece in chain(pieces, [None]):
                group += [] if piece is None else [piece.cast(schema)]
                if group and (piece is None or sum(map(len, group)) >= _GROUP_ROWS):
                    writer.write_table(pa.concat_tables(group).combine_chunks(), 2 * _GROUP_ROWS)
                    group.clear()
        content = memoryview(sink.getvalue())
        self._sizes[table][number] = len(content)
        return part_path(table, number), content


def schema_in_memory(table: str) -> pa.Schema:
    """Kernel names run to kilobytes, and are kept once each."""
    coded = pa.dictionary(pa.int32(), pa.string())
    names = _CODED.get(table, ())
    return pa.schema(f.with_type(coded) if f.name in names else f for f in TABLES[table])
