"""User annotations: their own durations, and the one that each kernel ran under."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints, spread
from hta_replay.compat.frame import parsed_frame
from hta_replay.compat.kernel_times import by_name
from hta_replay.compat.rank import Rank
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import pick

ON_DEVICE, ON_HOST = "gpu_user_annotation", "user_annotation"


def breakdown(
    ranks: Sequence[Rank], category: str, duration_ratio: float, most: int, always: list[int]
) -> pd.DataFrame:
    parts = [
        by_name(rank, rank.of_category(category), duration_ratio, most, always).assign(
            rank=rank.number
        )
        for rank in ranks
    ]
    return pd.concat(parts).sort_values(["rank", "name"], ignore_index=True)


def annotated_kernels(rank: Rank) -> pd.DataFrame:
    rows = rank.in_file_order(np.flatnonzero(rank.events.kind <= Kind.DEVICE_SYNC))
    marks = rank.of_category(ON_DEVICE)
    thread, mark_thread = rank.events.thread(rows), rank.events.thread(marks)
    shortest = np.full(len(rows), -1)
    for track in np.unique(mark_thread).tolist():
        own = np.flatnonzero(thread == track)
        own = own[np.argsort(rows[own])]
        shortest[own] = _shortest_overlapping(rank, rows[own], marks[mark_thread == track])
    names = pick(rank.events.name, shortest).astype(np.int64)
    return parsed_frame(rank, rows).reset_index(drop=True).assign(user_annotation=names)


def _shortest_overlapping(rank: Rank, rows: Ints, marks: Ints) -> Ints:
    """For each of `rows`, which are in order of start: one of `marks`, or -1."""
    events = rank.events
    marks = marks[np.argsort(events.duration[marks], kind="stable")]
    end = events.start[rows] + np.maximum(events.duration[rows], 1)
    first = np.searchsorted(np.maximum.accumulate(end), events.start[marks], side="right")
    stop = np.searchsorted(events.start[rows], events.end(marks))
    mark, place = spread(np.maximum(stop - first, 0))
    item = first[mark] + place
    overlaps = end[item] > events.start[marks[mark]]
    best = np.full(len(rows), len(marks))
    np.minimum.at(best, item[overlaps], mark[overlaps])
    return pick(marks, best)
