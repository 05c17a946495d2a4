"""The host's edges of the critical path: nested time, and the order of calls."""

import re

import numpy as np

from hta_replay.arrays import Flags, Ints
from hta_replay.compat.call_stack import walk
from hta_replay.compat.path_edges import DEPENDENCY, WORK, Edges, Nodes, edges
from hta_replay.compat.rank import Rank
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import pick

# HTA takes these to hold one lock, whichever thread makes them.
_LOCKING = frozenset(("cudaHostAlloc", "cudaLaunchKernel", "cudaMemcpyAsync"))
_BLOCKING = re.compile(
    r"(cuda|hip)((Device|Stream|Event)Synchronize|EventQuery|Memcpy|MemcpyWithStream)"
)


def host_edges(rank: Rank, nodes: Nodes, host: Ints, waiting_calls: Ints) -> list[Edges]:
    """`host` are the rows of the window, also those that have no nodes."""
    locking = rank.events.name_is(nodes.row, _LOCKING.__contains__)
    blocking = rank.events.name_is(nodes.row, _BLOCKING.fullmatch)
    blocking |= np.isin(nodes.row, waiting_calls)
    return [
        *_through_the_lock(nodes, locking),
        _along_threads(rank, nodes, host, locking, blocking),
    ]


def _through_the_lock(nodes: Nodes, locking: Flags) -> list[Edges]:
    """Each start leads to the next end, and so does an end with no start between."""
    node = np.flatnonzero(locking)
    starts, ends = node[nodes.is_start[node]], node[~nodes.is_start[node]]
    starts = starts[::-1]
    following = pick(ends, np.searchsorted(ends, starts))
    own = nodes.row[following] == nodes.row[starts]
    two_ends = ~nodes.is_start[node[:-1]] & ~nodes.is_start[node[1:]]
    return [
        edges(starts, following, np.where(own, WORK, DEPENDENCY), _if(own, nodes.row[starts])),
        edges(node[:-1][two_ends], node[1:][two_ends], DEPENDENCY),
    ]


def _along_threads(rank: Rank, nodes: Nodes, host: Ints, locking: Flags, blocking: Flags) -> Edges:
    steps = walk(rank, host, _threads(rank, host))
    node = np.where(steps.enters, nodes.start_of[steps.row], nodes.end_of[steps.row])
    node, (row, enters, thread, parent) = node[node >= 0], [part[node >= 0] for part in steps]
    inside = np.cumsum(np.where(enters, 1, -1))[:-1] > 0
    before, after = node[:-1], node[1:]
    owner = np.where(enters[:-1], row[:-1], np.where(enters[1:], parent[:-1], row[1:]))
    by_lock = locking[before] & locking[after] & (enters[:-1] | ~enters[1:])
    return edges(
        _if((thread[:-1] == thread[1:]) & ~by_lock, before),
        after,
        np.where(inside, WORK, DEPENDENCY),
        _if(inside, owner),
        weighs=np.logical_or(enters[1:], ~blocking[after]),
    )


def _threads(rank: Rank, host: Ints) -> Ints:
    """The autograd thread counts as the forward thread, if names show just one of each."""
    events, thread = rank.events, rank.events.thread(host)
    is_scope = np.isin(events.kind[host], (Kind.OPERATOR, Kind.ANNOTATION))

    def threads_with(part: str) -> Ints:
        return np.unique(thread[is_scope & events.name_is(host, lambda name: part in name)])

    forward, backward = threads_with("forward"), threads_with("autograd")
    if len(forward) == len(backward) == 1:
        return np.where(thread == backward, forward, thread)
    return thread


def _if(condition: Flags, values: Ints) -> Ints:
    return np.where(condition, values, -1)
