"""The plan's tasks while they run, under either network model.

A fixed task is settled as soon as its predecessors are; only flows need the model's clock.
"""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Ints, by_key
from hta_replay.compiled import compiled
from hta_replay.engine.plan import Plan

_FIXED = -1


class Tasks(NamedTuple):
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


def unstarted_tasks(plan: Plan) -> Tasks:
    count, edges = len(plan.duration_ns), plan.edges
    first_edge, order = by_key(edges.before, count)
    flow_of_task = np.full(count, _FIXED)
    flow_of_task[plan.flows.task] = np.arange(len(plan.flows.task))
    return Tasks(
        duration_ns=np.array(plan.duration_ns, dtype=np.int64),
        start_ns=np.array(plan.earliest_ns, dtype=np.int64),
        end_ns=np.zeros(count, dtype=np.int64),
        waits_for=np.bincount(edges.after, minlength=count),
        flow=flow_of_task,
        first_edge=first_edge,
        successor=edges.after[order],
        delay_ns=edges.delay_ns[order],
        flow_task=np.array(plan.flows.task, dtype=np.int64),
    )


@compiled
def first_flows(tasks: Tasks) -> list[int]:
    """Settle all that waits for no flow. Returns the flows whose start is then known, in order."""
    return _settle(tasks, [task for task in range(len(tasks.flow)) if tasks.waits_for[task] == 0])


@compiled
def finish_flow(tasks: Tasks, flow: int, end_ns: int) -> list[int]:
    """Returns the flows whose start is now known, in order."""
    ready = [0 for _ in range(0)]  # numba takes an empty list's type from its items
    _finish(tasks, tasks.flow_task[flow], end_ns, ready)
    return _settle(tasks, ready)


@compiled
def _settle(tasks: Tasks, ready: list[int]) -> list[int]:
    flows = [0 for _ in range(0)]
    while ready:
        task = ready.pop()
        if tasks.flow[task] == _FIXED:
            _finish(tasks, task, tasks.start_ns[task] + tasks.duration_ns[task], ready)
        else:
            heappush(flows, tasks.flow[task])
    return [heappop(flows) for _ in range(len(flows))]


@compiled
def _finish(tasks: Tasks, task: int, end_ns: int, ready: list[int]) -> None:
    tasks.end_ns[task] = end_ns
    for edge in range(tasks.first_edge[task], tasks.first_edge[task + 1]):
        successor = tasks.successor[edge]
        tasks.start_ns[successor] = max(tasks.start_ns[successor], end_ns + tasks.delay_ns[edge])
        tasks.waits_for[successor] -= 1
        if tasks.waits_for[successor] == 0:
            ready.append(successor)
