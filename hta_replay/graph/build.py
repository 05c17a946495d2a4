"""Join the processes of one run at their collectives, into a `Graph`."""

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.collectives.match import Collectives
from hta_replay.graph.cycles import edges_to_drop
from hta_replay.graph.delays import assign_delays
from hta_replay.graph.model import EdgeKind, Graph
from hta_replay.graph.process import ProcessGraph, build_process


def build_graph(run: Collectives) -> Graph:
    parts, call_start_task, call_end_task = _build_processes(run)
    offsets = [run.clock_offsets_ns[events.index] for events in run.processes]
    sizes = [len(part.start_ns) for part in parts]
    collective, waits = run.calls["collective"].to_numpy(), run.calls["waits"].to_numpy()
    arrival_ns = run.table["arrival_ns"].to_numpy()
    done_ns = arrival_ns + run.table["transfer_ns"].to_numpy()
    arrival_task = sum(sizes) + np.arange(len(run.table))
    transfer_task = arrival_task + len(run.table)

    skew = np.repeat(offsets, sizes)
    start = np.concatenate([p.start_ns for p in parts]) - skew
    end = np.concatenate([p.end_ns for p in parts]) - skew
    start, end = np.r_[start, arrival_ns, arrival_ns], np.r_[end, arrival_ns, done_ns]
    waiting_end = call_end_task[waits]
    start[waiting_end] = np.minimum(done_ns[collective[waits]], end[waiting_end])

    edges = [
        *(part.edges for part in parts),
        _edges(call_start_task, call_end_task, EdgeKind.WITHIN_COLLECTIVE),
        _edges(call_start_task, arrival_task[collective], EdgeKind.RENDEZVOUS),
        _edges(arrival_task, transfer_task, EdgeKind.WITHIN_COLLECTIVE),
        _edges(transfer_task[collective[waits]], waiting_end, EdgeKind.WITHIN_COLLECTIVE),
    ]
    before, after, kind = np.concatenate(edges, axis=1)
    dropped = edges_to_drop(before, after, kind, len(start))
    before, after, kind = before[~dropped], after[~dropped], kind[~dropped]
    process = np.searchsorted(np.cumsum(sizes), after, side="right")
    delay, unexplained = assign_delays(after, kind, start[after] - end[before], process)
    origin = int(start.min()) if len(start) else 0
    return Graph(
        origin_ns=origin,
        start_ns=start - origin,
        duration_ns=end - start,
        pinned=np.bincount(after, minlength=len(start)) == 0,
        before=before,
        after=after,
        kind=kind,
        delay_ns=delay,
        processes=[part.tasks for part in parts],
        arrival_task=arrival_task,
        transfer_task=transfer_task,
        call_start_task=call_start_task,
        call_end_task=call_end_task,
        dropped_edges=int(dropped.sum()),
        unexplained_ns=unexplained,
    )


def _build_processes(run: Collectives) -> tuple[list[ProcessGraph], Ints, Ints]:
    """Each process's part, and the first and the last task of each collective call."""
    call_process, call_row = run.calls["process"].to_numpy(), run.calls["row"].to_numpy()
    call_start_task, call_end_task = np.zeros((2, len(call_row)), dtype=np.int64)
    parts: list[ProcessGraph] = []
    first_task = 0
    for events in run.processes:
        own = slice(*np.searchsorted(call_process, [events.index, events.index + 1]))
        part = build_process(events, call_row[own], first_task)
        by_row = np.argsort(part.tasks.item_row)
        item = by_row[np.searchsorted(part.tasks.item_row, call_row[own], sorter=by_row)]
        call_start_task[own] = part.tasks.item_first_task[item]
        call_end_task[own] = part.tasks.item_last_task[item]
        parts.append(part)
        first_task += len(part.start_ns)
    return parts, call_start_task, call_end_task


def _edges(before: Ints, after: Ints, kind: EdgeKind) -> Ints:
    return np.stack((before, after, np.full(len(before), kind)))
