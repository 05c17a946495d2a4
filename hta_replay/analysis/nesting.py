"""How the events of host threads lie inside each other, from plain arrays."""

import numpy as np

from hta_replay.arrays import Ints


def parents(thread: Ints, start: Ints, end: Ints) -> Ints:
    """The innermost other event that is open on each one's thread at its start, or -1.

    Of two events with the same times, the first is the outer one.
    """
    order = np.lexsort((-end, start, thread))
    start, end = start[order], end[order]
    found = np.arange(len(order)) - 1
    found[np.diff(thread[order], prepend=-1) != 0] = -1
    looking = np.flatnonzero(found >= 0)
    # What had ended before a candidate began has ended before this event too, so it is skipped.
    while len(looking := looking[(found[looking] >= 0) & (end[found[looking]] <= start[looking])]):
        found[looking] = found[found[looking]]
    parent = np.empty(len(order), dtype=np.int64)
    parent[order] = np.where(found >= 0, order[found], -1)
    return parent


def innermost(thread: Ints, start: Ints, end: Ints, asked_thread: Ints, asked_time: Ints) -> Ints:
    """The innermost event that is open at each moment asked for, or -1."""
    joined = (
        np.append(thread, asked_thread),
        np.append(start, asked_time),
        np.append(end, asked_time),
    )
    return parents(*joined)[len(thread) :]


def outermost(thread: Ints, start: Ints, end: Ints) -> Ints:
    """The indices of the events that lie inside no other.

    The middle decides, since rounding can make neighbours overlap and a child outlast its parent.
    """
    order = np.lexsort((-end, start, thread))
    thread, start, end = thread[order], start[order], end[order]
    by_end = np.lexsort((end, thread))
    reach = end[by_end[np.maximum.accumulate(np.argsort(by_end))]]
    inside = np.zeros(len(order), dtype=bool)
    inside[1:] = (thread[1:] == thread[:-1]) & ((start + (end - start) // 2)[1:] < reach[:-1])
    return np.sort(order[~inside])


def stacks(parent: Ints, items: Ints) -> list[Ints]:
    """`items`, then their parents, and so on while any has one; -1 above the outermost."""
    found = []
    while (items >= 0).any():
        found.append(items)
        items = np.where(items >= 0, parent[items], -1)
    return found
