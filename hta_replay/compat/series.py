"""Queue lengths and copy bandwidth over time: a row for each start and each end."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from hta_replay.compat.describe import describe
from hta_replay.compat.rank import Rank
from hta_replay.trace.kinds import Kind

NO_QUEUE = pd.DataFrame(columns=["ts", "stream", "queue_length"], dtype=np.int64)
_SHORTEST_COPY_NS = 1000  # for one whose duration was rounded to nothing


def queue_lengths(rank: Rank) -> pd.DataFrame:
    """At one moment, launches come before starts."""
    events, work = rank.events, rank.launched
    rows, changing = np.tile(work, 2), np.append(rank.launch[work], work)
    order = np.lexsort((events.start[changing], events.pid[rows], events.stream[rows]))
    rows, changing = rows[order], changing[order]
    columns = {
        "ts": rank.ts(events.start[changing]),
        "pid": rank.ids("pid", rows),
        "tid": rank.ids("tid", rows),
        "stream": events.stream[rows],
        "queue_length": np.cumsum(np.where(order < len(work), 1, -1)),
    }
    return pd.DataFrame(columns, index=pd.Index(rank.position[changing], name="index"))


def time_at_full_queue(rank: Rank, series: pd.DataFrame, full: int) -> pd.DataFrame:
    lanes = [series[column].to_numpy() for column in ("pid", "stream") if column in series]
    held = series["ts"].groupby(lanes).shift(-1) - series["ts"]
    is_full = series["queue_length"].to_numpy() >= full
    total = held[is_full].groupby(series["stream"].to_numpy()[is_full]).sum().round(3)
    columns = {
        "rank": np.full(len(total), rank.number),
        "stream": total.index,
        "duration_at_max_queue_length": total.to_numpy(),
        "relative_duration_at_max_queue_length": (total / rank.duration).to_numpy(),
    }
    return pd.DataFrame(columns)


def bandwidths(rank: Rank) -> pd.DataFrame:
    """The sum of the recorded rates of the copies that run, for each direction."""
    events = rank.events
    rows = rank.in_file_order(events.of_kind(Kind.MEMORY))
    codes, of_row = np.unique(events.name[rows], return_inverse=True)
    labels, label = np.unique(list(map(_direction, rank.symbols.texts(codes))), return_inverse=True)
    start, duration = events.start[rows], events.duration[rows]
    time_ns = np.append(start, start + np.where(duration > 0, duration, _SHORTEST_COPY_NS))
    direction = np.tile(label[of_row], 2)
    order = np.lexsort((time_ns, direction))
    rate = rank.numbers("memory_bw_gbps", rows, 0.0)
    change = np.append(rate, -rate)[order]
    pieces = np.split(change, np.flatnonzero(np.diff(direction[order])) + 1)
    columns = {
        "ts": rank.ts(time_ns[order]),
        "pid": rank.ids("pid", np.tile(rows, 2)[order]),
        "name": pd.array(labels, dtype="str").take(direction[order]),
        "memory_bw_gbps": np.concatenate([np.cumsum(piece) for piece in pieces]),
    }
    return pd.DataFrame(columns, index=order)


def summary(by_rank: Mapping[int, pd.DataFrame], key: str, column: str) -> pd.DataFrame | None:
    if not by_rank:
        return None
    parts = [series[[key, column]].assign(rank=rank) for rank, series in by_rank.items()]
    table = describe(pd.concat(parts, ignore_index=True), ["rank", key], column)
    return pd.concat({column: table}, axis=1)


def _direction(name: str) -> str:
    """The first two words of "Memcpy HtoD (Pinned -> Device)"."""
    if name.startswith("Memcpy"):
        return name[: len("Memcpy HtoD")]
    return "Memset" if name.startswith("Memset") else "Memcpy Unknown"
