"""One rank's transfers, flows and link use, as asynchronous slices and counters.

Only complete events count as work, so a tool that loads the timeline passes over these.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.report.timeline_text import Texts, batches, encoded, joined, microseconds, only
from hta_replay.trace.model import Traffic

_TIMES = ("start_ns", "sending_ns", "end_ns")
_LINK_NAMES = {"nvlink": "NVLink", "network": "Network"}


def by_process(traffic: Traffic) -> list[Traffic]:
    frames = traffic.transfers, traffic.flows, traffic.link_use
    rows: list[Any] = [frame.groupby("process").indices for frame in frames]
    return [
        Traffic._make(
            [*(f.take(r.get(process, [])) for f, r in zip(frames, rows, strict=True)), ahead]
        )
        for process, ahead in enumerate(traffic.clock_ahead_ns[:, None])
    ]


def link_events(own: Traffic, pid: int, origin_ns: int) -> Iterator[Texts]:
    """Each begins with a comma. `origin_ns` is on the run's clock."""
    ids = f',"pid":{pid},"tid":{pid}'
    transfers = own.transfers.assign(**{c: own.transfers[c] - origin_ns for c in _TIMES})
    flows = own.flows.join(transfers[["sending_ns", "end_ns"]], on="transfer")
    flows = flows.rename(columns={"sending_ns": "start_ns"})
    for some in (transfers.iloc[rows] for rows in batches(len(transfers))):
        yield _slices(some, "transfer", encoded(some["operation"]), _transfer_args(some), ids)
    for some in (flows.iloc[rows] for rows in batches(len(flows))):
        yield _slices(some, "flow", _flow_names(some), _flow_args(some), ids)
    for some in (own.link_use.iloc[rows] for rows in batches(len(own.link_use))):
        yield joined(
            *(',\n{"ph":"C","name":', encoded(some["link"].map(_LINK_NAMES)), ids),
            *(',"ts":', microseconds(some["time_ns"].to_numpy() - origin_ns)),
            *(',"args":{"GB/s":', some["bytes_per_ns"].to_numpy(), "}}"),
        )


def _slices(rows: pd.DataFrame, category: str, name: Texts, args: Texts, ids: str) -> Texts:
    """With a plain "id", Perfetto would gather the slices of all ranks in one place."""
    number = rows.index.to_numpy() + 1
    keys = joined(f'"cat":"{category}","name":', name, ids, ',"id2":{"local":"', number, '"},"ts":')
    start, end = (microseconds(rows[column].to_numpy()) for column in ("start_ns", "end_ns"))
    return joined(',\n{"ph":"b",', keys, start, args, '},\n{"ph":"e",', keys, end, "}")


def _transfer_args(transfers: pd.DataFrame) -> Texts:
    modelled = only(
        (transfers["algorithm"] != "").to_numpy(),
        *(',"algorithm":', encoded(transfers["algorithm"])),
        *(
            joined(f',"{column}":', _whole(transfers[column]))
            for column in ("group_size", "flows", "nvlink_bytes", "network_bytes")
        ),
    )
    sized = transfers["size_bytes"].notna().to_numpy()
    return joined(
        *(',"args":{"collective":', transfers["collective"].to_numpy()),
        only(sized, ',"size_bytes":', _whole(transfers["size_bytes"])),
        *(modelled, "}"),
    )


def _flow_names(flows: pd.DataFrame) -> Texts:
    peer = flows["peer"].to_numpy()
    return joined(only(peer >= 0, '"to rank ', peer, '"'), only(peer < 0, '"to NVSwitch"'))


def _flow_args(flows: pd.DataFrame) -> Texts:
    link = encoded(flows["link"])
    return joined(',"args":{"size_bytes":', _whole(flows["bytes"]), ',"link":', link, "}")


def _whole(column: pd.Series) -> Ints:
    return column.fillna(0).to_numpy(dtype=np.int64)
