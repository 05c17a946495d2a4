"""Unions of time intervals."""

import numpy as np

from hta_replay.arrays import Ints


def merge(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The same time, covered by intervals that are in order and don't touch."""
    if not len(start):
        return start, end
    order = np.argsort(start, kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    apart = start[1:] > reach[:-1]
    return start[np.append(True, apart)], reach[np.append(apart, True)]


def covered(start: Ints, end: Ints) -> int:
    """The time in which at least one of the intervals runs."""
    merged_start, merged_end = merge(start, end)
    return int((merged_end - merged_start).sum())
