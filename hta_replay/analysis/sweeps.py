"""Arithmetic on time intervals, given as plain arrays of starts and ends."""

import numpy as np

from hta_replay.arrays import Ints, spread
from hta_replay.trace.intervals import merge


def covered_between(start: Ints, end: Ints, since: Ints, until: Ints) -> Ints:
    """For each window from `since` to `until`, the time in which one of the intervals runs."""
    if not len(start):
        return np.zeros(len(since), dtype=np.int64)
    start, end = merge(start, end)
    before = np.append(0, np.cumsum(end - start))

    def covered_until(times: Ints) -> Ints:
        begun = np.searchsorted(start, times)
        to_come = np.where(begun > 0, np.maximum(end[begun - 1] - times, 0), 0)
        return np.asarray(before[begun] - to_come)

    return covered_until(until) - covered_until(since)


def intersections(start: Ints, end: Ints, since: Ints, until: Ints) -> tuple[Ints, Ints]:
    """Every interval and window that share time, as indices. Windows are in order and apart."""
    first = np.searchsorted(until, start, side="right")
    counts = np.maximum(np.searchsorted(since, end) - first, 0)
    interval, place = spread(np.where(end > start, counts, 0))
    return interval, first[interval] + place


def time_by_mix(start: Ints, end: Ints, label: Ints, labels: int) -> Ints:
    """The time in which exactly each set of labels runs. Bit `n` of the index is label `n`."""
    times = np.append(start, end)
    order = np.argsort(times, kind="stable")
    mix = np.zeros(len(times), dtype=np.int64)
    for bit in range(labels):
        own = (label == bit).astype(np.int64)
        mix |= (np.cumsum(np.append(own, -own)[order]) > 0) << bit
    totals = np.zeros(1 << labels, dtype=np.int64)
    np.add.at(totals, mix[:-1], np.diff(times[order]))
    return totals


def levels(group: Ints, start: Ints, end: Ints, weights: Ints) -> tuple[Ints, Ints, Ints]:
    """The summed weight of a group's open intervals: the group, time and sum after each change.

    In order of group and time. Changes at one time count as one. `weights` can have several rows.
    """
    group, times = np.tile(group, 2), np.append(start, end)
    order = np.lexsort((times, group))
    group, times = group[order], times[order]
    level = np.append(weights, -weights, axis=-1)[..., order].cumsum(axis=-1)
    last = (np.diff(group, append=-1) != 0) | (np.diff(times, append=0) != 0)
    return group[last], times[last], level[..., last]


def latest_end_before(group: Ints, end: Ints) -> Ints:
    """For items in order of group: the latest end among the earlier ones of its group, or -1."""
    reach = np.full(len(end), -1)
    bounds = np.flatnonzero(np.diff(group, prepend=-1, append=-1))
    for first, stop in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
        reach[first + 1 : stop] = np.maximum.accumulate(end[first : stop - 1])
    return reach
