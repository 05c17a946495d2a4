"""Run a plan on a fabric, under one of the network models."""

from heapq import heappop, heappush
from typing import Literal

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.compiled import compiled
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.fluid import Network, empty_network, enter, leave, reshare
from hta_replay.engine.plan import UNBOUND_NS, Plan, Schedule, Watch
from hta_replay.engine.tasks import Tasks, finish_flow, first_flows, unstarted_tasks
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.routing import find_routes

Model = Literal["fluid", "packet"]

_ENTERS = 0  # the version of a flow that has had no rate yet


def run_plan(
    plan: Plan,
    fabric: Fabric,
    conf: NetworkConf | None = None,
    model: Model = "fluid",
    watch: Watch = Watch(),  # noqa: B008 (a tuple)
) -> Schedule:
    """When each task starts and ends. The same plan always gives the same schedule.

    Without `conf`, links are plain pipes: no headers and no acknowledgements.
    """
    if model == "packet":
        from hta_replay.engine.packet.run import run_packets

        return run_packets(plan, fabric, conf or NetworkConf(), watch)
    flows, tasks = plan.flows, unstarted_tasks(plan)
    routes = find_routes(fabric, flows.source, flows.destination)
    latency = np.array(flows.latency_ns, dtype=np.int64)
    _run(tasks, empty_network(flows, routes, fabric), latency, routes.latency_ns)
    if tasks.waits_for.any():
        raise ValueError(f"The plan has a cycle, for which task {tasks.waits_for.argmax()} waits.")
    return Schedule(tasks.start_ns, tasks.end_ns, latency, np.zeros(len(fabric.link_from)))


@compiled
def _run(tasks: Tasks, network: Network, send_latency_ns: Ints, path_latency_ns: Ints) -> None:
    agenda = [(0, 0, 0) for _ in range(0)]  # numba takes an empty list's type from its items
    touched_links = [0 for _ in range(0)]
    now = UNBOUND_NS
    for flow in first_flows(tasks):
        heappush(agenda, (tasks.start_ns[tasks.flow_task[flow]] + send_latency_ns[flow], flow, 0))
    while agenda:
        # A negative delay can put a flow's start in the past; its bytes then leave now.
        now = max(now, agenda[0][0])
        while agenda and agenda[0][0] <= now:
            _, flow, version = heappop(agenda)
            if version == _ENTERS:
                enter(network, flow, touched_links)
            elif version == network.version[flow]:
                leave(network, flow, touched_links)
                for free in finish_flow(tasks, flow, now + path_latency_ns[flow]):
                    start = tasks.start_ns[tasks.flow_task[free]]
                    heappush(agenda, (start + send_latency_ns[free], free, 0))
        reshare(network, touched_links, now, agenda)
