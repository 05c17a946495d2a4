"""From a window of one rank to its `CPGraph`."""

import warnings

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.compat.path import CPGraph
from hta_replay.compat.path_device import device_edges, uses_hip
from hta_replay.compat.path_edges import joined, make_nodes
from hta_replay.compat.path_host import host_edges
from hta_replay.compat.path_search import heaviest_path
from hta_replay.compat.rank import Rank
from hta_replay.errors import InputError, TraceWarning
from hta_replay.trace.kinds import Kind

Instance = int | tuple[int, int] | None


def critical_path(
    rank: Rank, annotation: str, instance: Instance, data_load_events: list[str]
) -> CPGraph | None:
    events = rank.events
    everything = np.arange(len(events.start))
    marks = everything[events.name_is(everything, lambda name: annotation in name)]
    if not len(marks):
        return None
    if annotation:
        marks = _instances(rank.in_file_order(marks), annotation, instance)
    inside = (events.start >= events.start[marks].min()) & (events.start <= events.end(marks).max())
    inside &= (events.kind > Kind.DEVICE_ANNOTATION) & (events.duration > 0)
    host = np.flatnonzero(inside)
    work = rank.work[(rank.launch[rank.work] >= 0) & inside[rank.launch[rank.work]]]
    has_nodes = (events.kind[host] == Kind.API_CALL) | _is_operator(rank, host)
    has_nodes |= events.name_is(host, lambda name: any(part in name for part in data_load_events))
    rows = np.append(host[has_nodes], work)

    nodes = make_nodes(rows, events.start[rows], events.end(rows), rank.position)
    on_device, waiting_calls = device_edges(rank, nodes)
    edges = joined(host_edges(rank, nodes, host, waiting_calls) + on_device)
    weight_ns = (nodes.time_ns[edges.end] - nodes.time_ns[edges.begin]) * edges.weighs
    path = heaviest_path(len(nodes.row), edges.begin, edges.end, np.maximum(weight_ns, 0))
    if len(work) and not uses_hip(events) and not len(events.of_kind(Kind.DEVICE_SYNC)):
        warnings.warn(
            "The trace has no cuda_sync events, so this path can't return from the device to the "
            "host. Record with _ExperimentalConfig(enable_cuda_sync_events=True), or use "
            "hta_replay.critical_path, which infers the waits.",
            TraceWarning,
            stacklevel=3,
        )
    return CPGraph(rank, np.append(host, work), nodes, edges, weight_ns, path, data_load_events)


def _is_operator(rank: Rank, rows: Ints) -> Ints:
    """By category: old traces file their annotations there too."""
    return np.asarray(rank.category[rows] == rank.symbols.sym_index.get("cpu_op", -1))


def _instances(marks: Ints, annotation: str, instance: Instance) -> Ints:
    first, last = instance if isinstance(instance, tuple | list) else (instance or 0,) * 2
    chosen = marks[first : last + 1 or None]
    if not len(chosen):
        raise InputError(
            f"There is no instance {instance} of {annotation!r}: it occurs {len(marks)} times, "
            "counted from 0. The last step is kept only with include_last_profiler_step=True."
        )
    return chosen
