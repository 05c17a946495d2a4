"""Turn a run's graph and traffic into the engine's `Plan`, with a what-if applied."""

from collections.abc import Sequence

import numpy as np

from hta_replay.arrays import Floats, Ints
from hta_replay.collectives.match import Collectives
from hta_replay.engine.plan import UNBOUND_NS, Edges, Flows, Plan
from hta_replay.errors import InputError
from hta_replay.graph.model import EdgeKind, Graph
from hta_replay.predict.host_time import ThreadWork
from hta_replay.predict.traffic import Traffic
from hta_replay.predict.what_if import WhatIf

_MOST_TOTAL_NS = 2e18


def build_plan(
    run: Collectives,
    graph: Graph,
    traffic: Traffic,
    threads: Sequence[ThreadWork],
    what_if: WhatIf,
) -> Plan:
    """The graph's tasks keep their numbers, and the flows follow them."""
    factor = _factors_by_name(run, graph, what_if)
    collective = run.calls["collective"].to_numpy()
    by_name = np.zeros(len(run.table))
    np.maximum.at(by_name, collective, factor[graph.call_end_task])
    by_bandwidth = np.where(traffic.follows_bandwidth, 1 / what_if.bandwidth, 1)
    factor[graph.transfer_task] = by_name * by_bandwidth
    factor[graph.call_end_task] *= by_bandwidth[collective]

    duration: Floats = np.multiply(factor, graph.duration_ns, dtype=np.float64)
    for work in threads:
        scaled = np.diff(work.work_ns[work.cut_knot], prepend=0)
        duration[work.cut_task] = np.where(graph.duration_ns[work.cut_task] > 0, scaled, 0)
    slowest_link = traffic.fabric.bytes_per_ns.min() * what_if.bandwidth
    most_bytes = traffic.flows["bytes"].sum() * by_name.max(initial=1)
    if not (duration.sum() < _MOST_TOTAL_NS and most_bytes <= slowest_link * _MOST_TOTAL_NS):
        raise InputError("With these factors the job would last for decades. Use milder ones.")

    # Kernels that overlap on a stream do so by a share of the first one.
    overlaps = (graph.kind == EdgeKind.STREAM) & (graph.delay_ns < 0)
    delay = np.where(overlaps, np.minimum(factor[graph.before], 1), 1.0)
    delay *= graph.delay_ns

    owner = traffic.flows["collective"].to_numpy()
    flows = _flows(traffic, duration[graph.transfer_task][owner], by_name[owner], what_if, graph)
    duration[graph.transfer_task[owner]] = 0  # it now only waits for its flows
    none = np.zeros(len(owner), dtype=np.int64)
    # A transfer that was measured as shorter than its path's latency keeps that time.
    excess = np.minimum(
        graph.duration_ns[graph.transfer_task[owner]] - 1 - traffic.flows["path_ns"], 0
    )
    return Plan(
        duration_ns=np.append(_whole(duration), none),
        earliest_ns=np.append(
            np.where(graph.pinned, graph.start_ns, UNBOUND_NS), none + UNBOUND_NS
        ),
        edges=Edges(
            before=np.concatenate((graph.before, graph.arrival_task[owner], flows.task)),
            after=np.concatenate((graph.after, flows.task, graph.transfer_task[owner])),
            delay_ns=np.concatenate((_whole(delay), none, excess)),
        ),
        flows=flows,
    )


def _factors_by_name(run: Collectives, graph: Graph, what_if: WhatIf) -> Floats:
    factor = np.ones(len(graph.duration_ns))
    for events, tasks in zip(run.processes, graph.processes, strict=True):
        factor[tasks.item_last_task] = what_if.factors(events, tasks.item_row)
    return factor


def _flows(
    traffic: Traffic, transfer_ns: Floats, by_name: Floats, what_if: WhatIf, graph: Graph
) -> Flows:
    """Each flow, capped so that it lasts `transfer_ns` unless it has to share a full link."""
    records = traffic.flows
    # A collective scaled by name sends more or less, at the same rate.
    size = records["bytes"].to_numpy() * by_name
    sending_ns = np.maximum(transfer_ns - records["path_ns"].to_numpy(), 1)
    return Flows(
        task=len(graph.duration_ns) + np.arange(len(records)),
        source=records["from_node"].to_numpy(),
        destination=records["to_node"].to_numpy(),
        size_bytes=size,
        latency_ns=np.zeros(len(records), dtype=np.int64),
        max_bytes_per_ns=np.where(size > 0, size / sending_ns, np.inf),
    )


def _whole(nanoseconds: Floats) -> Ints:
    return np.rint(nanoseconds).astype(np.int64)
