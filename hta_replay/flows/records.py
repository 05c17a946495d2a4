"""`FlowRecords`: a job's flows and what each waits for, with no trace or fabric at hand."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from hta_replay.arrays import Ints


class Listed(NamedTuple):
    """A list of numbers for each row, as pairs in order of row."""

    row: Ints
    value: Ints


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
