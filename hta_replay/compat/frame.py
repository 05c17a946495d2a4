"""A rank's events as the frame that HTA's parser makes."""

import json
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hta_replay.arrays import Ints
from hta_replay.compat.rank import Rank

# HTA's column: ours, and the value of an event without the argument
_SPARSE = {
    "wait_on_stream": ("wait_on_stream", -1),
    "wait_on_cuda_event_record_corr_id": ("wait_on_record", -1),
    "process_rank": ("root_or_peer", -1),
    "in_msg_nelems": ("in_elements", 0),
    "out_msg_nelems": ("out_elements", 0),
    "group_size": ("group_size", 0),
    "collective_name": ("collective", ""),
    "msg_dtype": ("dtype", ""),
    "in_split_size": ("in_splits", "[]"),
}
_IDS = ("external_id", "python_id", "python_parent_id")


def parsed_frame(rank: Rank, rows: Ints) -> pd.DataFrame:
    events, table = rank.events, rank.table
    columns = {
        "index": rank.position[rows],
        "cat": rank.category[rows],
        "name": events.name[rows].astype(np.int64),
        "pid": rank.ids("pid", rows),
        "tid": rank.ids("tid", rows),
        "ts": rank.ts(events.start[rows]),
        "dur": rank.us(events.duration[rows]),
        "end": rank.ts(events.end(rows)),
        "stream": rank.stream[rows],
        "correlation": events.correlation[rows],
        "bytes": table["bytes"].to_numpy()[rows],
        "memory_bw_gbps": rank.numbers("memory_bw_gbps", rows, 0.0),
        **{column: rank.numbers(column, rows, -1) for column in _IDS},
        "input_dims": _decoded(table["input_dims"].take(rows)),
        "input_type": _decoded(table["input_types"].take(rows)),
        "input_strides": _decoded(table["input_strides"].take(rows)),
        **{column: _sparse(rank, *own)[rows] for column, own in _SPARSE.items()},
        "out_split_size": _decoded(table["out_split_size"].take(rows), "[]"),
        "index_correlation": _partners(rank)[rows],
        "iteration": rank.iteration[rows],
    }
    index = pd.Index(rank.position[rows])
    # Without a type, pandas would copy every text into an Arrow array.
    series = {c: pd.Series(v, index, dtype=v.dtype, copy=False) for c, v in columns.items()}
    return pd.DataFrame(series, copy=False)


def _partners(rank: Rank) -> Ints:
    """A graph's launch points to the first of its kernels, and each of them points back."""
    partner = np.minimum(rank.events.correlation, 0)
    launched = np.flatnonzero(rank.launch >= 0)[::-1]
    partner[launched] = rank.position[rank.launch[launched]]
    partner[rank.launch[launched]] = rank.position[launched]
    return np.asarray(partner)


def _decoded(column: pd.Series, default: str = "-1") -> NDArray[Any]:
    """The values behind JSON texts. Each distinct one is decoded once."""
    place, texts = column.factorize()
    values = [json.loads(str(text)) if text else default for text in texts.tolist()]
    return np.fromiter([*values, default], dtype=object).take(place)


def _sparse(rank: Rank, column: str, default: Any) -> NDArray[Any]:
    values = rank.events.sparse_args[column]
    values = values[values != ("" if isinstance(default, str) else -1)]
    dtype = object if isinstance(default, str) else np.int64
    filled = np.empty(len(rank.position), dtype=dtype)
    filled.fill(default)
    filled[values.index] = values.to_numpy()
    return filled
