"""How the host's events nest: the order in which a walk enters and leaves them."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Ints
from hta_replay.compat.rank import Rank
from hta_replay.trace.links import last_in_group, pick


class Walk(NamedTuple):
    """Each event twice. An event that outlasts the one it began in is left before that one."""

    row: Ints
    enters: Flags
    thread: Ints
    parent: Ints  # the row of the event around it, or -1


def walk(rank: Rank, rows: Ints, thread: Ints) -> Walk:
    """`thread` is by place in `rows`."""
    start, duration = rank.events.start[rows], rank.events.duration[rows]
    # At one moment, ends come first, then starts, and last the ends of events without length.
    turn = np.append(np.ones(len(rows), dtype=np.int8), np.where(duration > 0, 0, 2))
    keys = np.tile(rank.position[rows], 2), np.tile(-duration, 2), turn
    order = np.lexsort((*keys, np.append(start, start + duration), np.tile(thread, 2)))
    enters = order < len(rows)
    row, thread = np.tile(rows, 2)[order], np.tile(thread, 2)[order]
    level = np.cumsum(np.where(enters, 1, -1)) + ~enters
    entry, exit_ = np.argsort(level, kind="stable").reshape(-1, 2).T
    row[exit_] = row[entry]
    parent = np.empty_like(row)
    around = last_in_group(level[entry], entry, level[entry] - 1, entry)
    parent[entry] = parent[exit_] = pick(row[entry], around)
    return Walk(row, enters, thread, parent)
