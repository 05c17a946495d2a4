"""Write SimAI's flow file, in the form that its replayer can run."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hta_replay.arrays import by_key
from hta_replay.errors import InputError, TraceWarning
from hta_replay.flows.dependencies import rows_of_ids
from hta_replay.flows.records import FlowRecords, Listed
from hta_replay.flows.tables import batches, joined, list_column

_PACKET_BYTES = 4096
_PRIORITY_GROUP = 3
_DESTINATION_PORT = 100
_NO_GROUP = 5


def write_simai(records: FlowRecords, path: Path) -> None:
    """The replayer reads `prev` as flow ids, so the parents go there too.

    It also stalls at an empty layer, so the layers are renumbered from 0, in their order.
    """
    if not records.is_flow.all():
        raise ValueError("SimAI's flow file can't hold kernels. Turn them into delays first.")
    if records.table.empty:
        raise InputError(f"{path.name}: there are no flows to write, and SimAI needs one.")
    if len(records.prev.value) and not len(records.parents.value):
        notice = f"{path.name} has no dependencies: parents are written, and there is only prev."
        warnings.warn(notice, TraceWarning, stacklevel=3)
    fields = _fields(records)
    with path.open("wb") as file:
        file.write(b"%d\n" % len(fields))
        for batch in batches(fields):
            lines = pc.binary_join_element_wise(*map(_text, batch.columns), " ")
            block = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            file.write(block[0].as_buffer())
            file.write(b"\n")


def _fields(records: FlowRecords) -> pa.Table:
    rows = len(records.table)
    source, destination, size = map(records.numbers, ("src", "dst", "size_bytes"))
    parents = list_column(_with_length(records.parents, rows), rows)

    def label(name: str, default: int | str) -> pa.Array:
        kind = pa.scalar(default).type
        if name not in records.table:
            return pa.repeat(default, rows)
        return pa.array(records.table[name]).cast(kind).fill_null(default)

    return pa.table(
        {
            "flow_id": records.numbers("flow_id"),
            "src": source,
            "dst": destination,
            "size": size,
            "channel": label("channel", 0),
            "chunk_id": label("chunk_id", 0),
            "chunk_count": label("chunk_count", 1),
            "conn_type": pc.replace_substring_regex(label("conn_type", "RING"), r"^$|\s", "_"),
            "start_time": pa.repeat(0, rows),
            "pg": pa.repeat(_PRIORITY_GROUP, rows),
            "maxPacketCount": -(-size // _PACKET_BYTES),
            "port": 100 * source + destination,
            "dport": pa.repeat(_DESTINATION_PORT, rows),
            "prev": parents,
            "parents": parents,
            "children": list_column(_with_length(_children(records), rows), rows),
            "layer_num": pd.factorize(records.numbers("layer"), sort=True)[0],
            "group_type": label("group_type", _NO_GROUP),
            "op": label("op", 0),
            "loopstate": label("loopstate", 0),
            "relative_delay_ns": records.numbers("relative_delay_ns"),
        }
    )


def _children(records: FlowRecords) -> Listed:
    parent_rows = rows_of_ids(records, records.parents, "parent")
    order = by_key(parent_rows, len(records.table))[1]
    return Listed(parent_rows[order], records.numbers("flow_id")[records.parents.row[order]])


def _with_length(listed: Listed, rows: int) -> Listed:
    offsets = listed.offsets(rows)
    return Listed(
        np.insert(listed.row, offsets[:-1], np.arange(rows)),
        np.insert(listed.value, offsets[:-1], np.diff(offsets)),
    )


def _text(column: pa.Array) -> pa.Array:
    return joined(column) if pa.types.is_large_list(column.type) else column.cast(pa.string())
