"""The event loop. A fixed task is settled once its predecessors are; only flows need a clock."""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Ints, by_key
from hta_replay.compiled import compiled
from hta_replay.engine.fluid import Agenda, Network, empty_network, enter, leave, reshare
from hta_replay.engine.plan import UNBOUND_NS, Plan, Schedule
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.routing import find_routes

_FIXED = -1
_ENTERS = 0  # the version of a flow that has had no rate yet


class _Tasks(NamedTuple):
    # By task
    duration_ns: Ints
    start_ns: Ints
    end_ns: Ints
    waits_for: Ints  # how many of its predecessors have no end yet
    flow: Ints
    first_edge: Ints
    # By edge, in order of predecessor
    successor: Ints
    delay_ns: Ints
    # By flow
    flow_task: Ints
    send_latency_ns: Ints
    path_latency_ns: Ints


def run_plan(plan: Plan, fabric: Fabric) -> Schedule:
    """When each task starts and ends. The same plan always gives the same schedule."""
    count, edges, flows = len(plan.duration_ns), plan.edges, plan.flows
    routes = find_routes(fabric, flows.source, flows.destination)
    first_edge, order = by_key(edges.before, count)
    flow_of_task = np.full(count, _FIXED)
    flow_of_task[flows.task] = np.arange(len(flows.task))
    tasks = _Tasks(
        duration_ns=np.array(plan.duration_ns, dtype=np.int64),
        start_ns=np.array(plan.earliest_ns, dtype=np.int64),
        end_ns=np.zeros(count, dtype=np.int64),
        waits_for=np.bincount(edges.after, minlength=count),
        flow=flow_of_task,
        first_edge=first_edge,
        successor=edges.after[order],
        delay_ns=edges.delay_ns[order],
        flow_task=np.array(flows.task, dtype=np.int64),
        send_latency_ns=np.array(flows.latency_ns, dtype=np.int64),
        path_latency_ns=routes.latency_ns,
    )
    _run(tasks, empty_network(flows, routes, fabric))
    if tasks.waits_for.any():
        raise ValueError(f"The plan has a cycle, for which task {tasks.waits_for.argmax()} waits.")
    return Schedule(tasks.start_ns, tasks.end_ns)


@compiled
def _run(tasks: _Tasks, network: Network) -> None:
    ready = [task for task in range(len(tasks.flow)) if tasks.waits_for[task] == 0]
    agenda = [(0, 0, 0) for _ in range(0)]  # numba takes an empty list's type from its items
    touched_links = [0 for _ in range(0)]
    now = UNBOUND_NS
    _start_ready(tasks, ready, agenda)
    while agenda:
        # A negative delay can put a flow's start in the past; its bytes then leave now.
        now = max(now, agenda[0][0])
        while agenda and agenda[0][0] <= now:
            _, flow, version = heappop(agenda)
            if version == _ENTERS:
                enter(network, flow, touched_links)
            elif version == network.version[flow]:
                leave(network, flow, touched_links)
                _finish(tasks, tasks.flow_task[flow], now + tasks.path_latency_ns[flow], ready)
                _start_ready(tasks, ready, agenda)
        reshare(network, touched_links, now, agenda)


@compiled
def _start_ready(tasks: _Tasks, ready: list[int], agenda: Agenda) -> None:
    while ready:
        task = ready.pop()
        flow = tasks.flow[task]
        if flow == _FIXED:
            _finish(tasks, task, tasks.start_ns[task] + tasks.duration_ns[task], ready)
        else:
            heappush(agenda, (tasks.start_ns[task] + tasks.send_latency_ns[flow], flow, _ENTERS))


@compiled
def _finish(tasks: _Tasks, task: int, end_ns: int, ready: list[int]) -> None:
    tasks.end_ns[task] = end_ns
    for edge in range(tasks.first_edge[task], tasks.first_edge[task + 1]):
        successor = tasks.successor[edge]
        tasks.start_ns[successor] = max(tasks.start_ns[successor], end_ns + tasks.delay_ns[edge])
        tasks.waits_for[successor] -= 1
        if tasks.waits_for[successor] == 0:
            ready.append(successor)
