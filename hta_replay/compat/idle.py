"""The gaps on each stream, each under one of HTA's three labels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hta_replay.analysis.sweeps import latest_end_before
from hta_replay.analysis.work import streams_of
from hta_replay.compat.describe import describe
from hta_replay.compat.rank import Rank

CATEGORIES = ("host_wait", "kernel_wait", "other")


def gaps(rank: Rank, streams: Sequence[int] | None, short_us: float) -> pd.DataFrame:
    """A row for each kernel or copy, with the time since its stream was last busy.

    `place` orders the streams: as given, or else as they first occur in the file.
    """
    events, rows = rank.events, rank.work
    if streams is None or not len(streams):
        streams = pd.unique(events.stream[rank.in_file_order(rows)]).tolist()
    rows = rows[np.isin(events.stream[rows], streams)]
    lane = streams_of(events, rows).of_item
    order = np.lexsort((rank.position[rows], events.start[rows], lane))
    rows, lane = rows[order], lane[order]
    free, follows = latest_end_before(lane, events.end(rows)), np.diff(lane, prepend=-1) == 0
    gap_ns = np.maximum(events.start[rows] - free, 0)
    launch = rank.launch[rows]
    late = follows & (launch >= 0) & (events.start[launch] > free)
    columns = {
        "place": pd.Index(list(dict.fromkeys(streams))).get_indexer(pd.Index(events.stream[rows])),
        "stream": events.stream[rows],
        "idle_category": np.select([late, follows & (gap_ns < short_us * 1000)], [0, 1], 2),
        "gap": np.where(follows, gap_ns / 1000, np.nan),
    }
    return pd.DataFrame(columns)


def totals(rank: Rank, gaps: pd.DataFrame) -> pd.DataFrame:
    idle = gaps.groupby(["place", "stream", "idle_category"])["gap"].sum()
    share = idle / idle.groupby(level="place").transform("sum")
    table = pd.DataFrame({"idle_time": idle.round(3), "idle_time_ratio": share.round(2)})
    return _labeled(rank, table)


def statistics(rank: Rank, gaps: pd.DataFrame) -> pd.DataFrame:
    table = describe(gaps, ["place", "stream", "idle_category"], "gap").round(2)
    return _labeled(rank, table).set_index("idle_category")


def _labeled(rank: Rank, table: pd.DataFrame) -> pd.DataFrame:
    table = table.reset_index().rename(columns={"place": "rank"})
    names = pd.array(CATEGORIES, dtype="str").take(table["idle_category"].to_numpy())
    return table.assign(rank=rank.number, idle_category=names)
