"""`FlowRecords`: a job's flows and what each waits for, with no trace or fabric at hand."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.errors import InputError

NUMBER_COLUMNS = (
    "flow_id",
    "src",
    "dst",
    "size_bytes",
    "layer",
    "relative_delay_ns",
    "duration_ns",
)
KINDS = ("flow", "kernel")


class Listed(NamedTuple):
    """A list of numbers for each row, as pairs in order of row."""

    row: Ints
    value: Ints

    def offsets(self, rows: int) -> Ints:
        """Row `r` has `value[offsets[r] : offsets[r + 1]]`."""
        return np.append(0, np.cumsum(np.bincount(self.row, minlength=rows)))


NOTHING_LISTED = Listed(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64))


class Origin(NamedTuple):
    """Where rows came from, for messages."""

    file: str = "The flow records"
    lines: Ints | None = None  # by row; None where there are no lines

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.file}, {self.place(row)}: {problem}")


def first_set(flags: Flags) -> int | None:
    return int(flags.argmax()) if flags.any() else None


@dataclass(frozen=True, eq=False)
class FlowRecords:
    """`table` has a row for each flow or kernel.

    Always there, as int64: `flow_id` (kernels are numbered too), `src`, `dst`, `size_bytes`,
    `layer`, `relative_delay_ns`, and `duration_ns`, which only kernels use. `kind` is "flow" or
    "kernel". A kernel runs on `src`, for its duration; it waits for its parents and then for its
    delay, and is no part of any layer.

    SimAI's labels, which no replay reads: `channel`, `chunk_id`, `chunk_count`, `conn_type`,
    `group_type`, `op`, `loopstate`. Other columns are kept as they are.
    """

    table: pd.DataFrame
    parents: Listed  # flow ids
    prev: Listed  # flow ids, or ranks in a file that SimAI recorded
    origin: Origin = Origin()  # noqa: RUF009 (a tuple)
    warnings: tuple[str, ...] = ()  # from reading the file

    @property
    def is_flow(self) -> Flags:
        return (self.table["kind"] == "flow").to_numpy(dtype=bool)

    def numbers(self, column: str) -> Ints:
        return self.table[column].to_numpy(dtype=np.int64)
