"""The graph that HTA's critical path runs through: a start and an end node for each event."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Ints


class CPEdgeType(Enum):
    OPERATOR_KERNEL = "critical_path_operator"
    DEPENDENCY = "critical_path_dependency"
    KERNEL_LAUNCH_DELAY = "critical_path_kernel_launch_delay"
    KERNEL_KERNEL_DELAY = "critical_path_kernel_kernel_delay"
    SYNC_DEPENDENCY = "critical_path_sync_dependency"


EDGE_TYPES = tuple(CPEdgeType)
WORK, DEPENDENCY, LAUNCH_DELAY, KERNEL_DELAY, SYNC = range(len(EDGE_TYPES))


class Nodes(NamedTuple):
    """In order of time."""

    row: Ints
    time_ns: Ints
    is_start: Flags
    # By row of the rank. -1 for an event without nodes, and in a last place for the row -1.
    start_of: Ints
    end_of: Ints


class Edges(NamedTuple):
    begin: Ints
    end: Ints
    type: Ints  # a place in `EDGE_TYPES`
    weighs: Flags  # the time between its nodes; else nothing
    owner: Ints  # the row of the event that the time is booked to, or -1

    def take(self, which: Flags | Ints) -> "Edges":
        return Edges._make(column[which] for column in self)


def edges(
    begin: Ints,
    end: Ints,
    edge_type: int | Ints,
    owner: int | Ints = -1,
    weighs: bool | Flags = True,
) -> Edges:
    """Without those that lack a node."""
    weighs = weighs & ~np.isin(edge_type, (DEPENDENCY, SYNC))
    every = Edges._make(np.broadcast_arrays(begin, end, edge_type, weighs, owner))
    return every.take((begin >= 0) & (end >= 0))


def joined(parts: list[Edges]) -> Edges:
    """Each pair of nodes once."""
    every = Edges._make(np.concatenate(column) for column in zip(*parts, strict=True))
    _, first = np.unique(every.begin << 32 | every.end, return_index=True)
    return every.take(np.sort(first))


def make_nodes(rows: Ints, start_ns: Ints, end_ns: Ints, position: Ints) -> Nodes:
    time_ns = np.append(start_ns, end_ns)
    order = np.lexsort((np.tile(position[rows], 2), time_ns))
    row, is_start = np.tile(rows, 2)[order], order < len(rows)
    start_of, end_of = np.full((2, len(position) + 1), -1)
    start_of[row[is_start]] = np.flatnonzero(is_start)
    end_of[row[~is_start]] = np.flatnonzero(~is_start)
    return Nodes(row, time_ns[order], is_start, start_of, end_of)
