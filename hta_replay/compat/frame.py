"""A rank's events as the frame that HTA's parser makes."""

from typing import Any

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hta_replay.arrays import Ints
from hta_replay.compat.rank import Rank
from hta_replay.compat.sources import BANDWIDTH_ARG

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
_IDS = {
    "external_id": "External id",
    "python_id": "Python id",
    "python_parent_id": "Python parent id",
}
_SHAPES = {
    "input_dims": "input_dims",
    "input_type": "input_types",
    "input_strides": "Input Strides",
}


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
        "memory_bw_gbps": rank.numbers(BANDWIDTH_ARG, rows, 0.0),
        **{column: rank.numbers(argument, rows, -1) for column, argument in _IDS.items()},
        **{column: _texts(table[own], "-1", as_json=True)[rows] for column, own in _SHAPES.items()},
        **{column: _sparse(rank, *own)[rows] for column, own in _SPARSE.items()},
        "out_split_size": _texts(table["Out split size"], "[]")[rows],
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


def _texts(column: pd.Series, default: str, as_json: bool = False) -> NDArray[Any]:
    column = column.astype("category")
    texts = column.cat.categories.tolist()
    values = [_from_json(text) for text in texts] if as_json else texts
    return np.fromiter([*values, default], dtype=object)[column.cat.codes]


def _from_json(text: Any) -> Any:
    try:
        return msgspec.json.decode(str(text))
    except msgspec.DecodeError:
        return text


def _sparse(rank: Rank, column: str, default: Any) -> NDArray[Any]:
    values = rank.events.sparse_args[column]
    values = values[values != ("" if isinstance(default, str) else -1)]
    dtype = object if isinstance(default, str) else np.int64
    filled = np.empty(len(rank.position), dtype=dtype)
    filled.fill(default)
    filled[values.index] = values.to_numpy()
    return filled
