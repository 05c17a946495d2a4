"""Run a scenario in the engine. The graph's tasks keep their numbers, and the flows follow them."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Floats, Ints
from hta_replay.engine.plan import UNBOUND_NS, Edges, Flows, Plan
from hta_replay.engine.run import run_plan
from hta_replay.errors import InputError
from hta_replay.predict.network.ports import port_fabric, port_of
from hta_replay.predict.scenario import Scenario

_MOST_TOTAL_NS = 2e18


class Times(NamedTuple):
    """By task of the graph, on its clock."""

    start_ns: Ints
    end_ns: Ints


def run_scenario(scenario: Scenario) -> Times:
    job = scenario.job
    ports = port_fabric(len(job.run.processes), job.calibration.service.width)
    schedule = run_plan(_plan(scenario), ports)
    tasks = len(job.graph.duration_ns)
    return Times(schedule.start_ns[:tasks], schedule.end_ns[:tasks])


def _plan(scenario: Scenario) -> Plan:
    graph, calls, kept = scenario.job.graph, scenario.job.run.calls, scenario.kept
    duration = scenario.duration_ns.copy()
    duration[graph.transfer_task] = scenario.transfers.total_ns * scenario.transfer_factor
    if not duration.sum() < _MOST_TOTAL_NS:
        raise InputError("With these factors the job would last for decades. Use milder ones.")
    on_port = scenario.job.calibration.service.shares[calls["collective"]] & calls["waits"]
    call = np.flatnonzero(on_port)
    flows, owner = _flows(scenario, call), calls["collective"].to_numpy()[call]
    duration[graph.transfer_task[owner]] = 0  # it now only waits for its flows
    none = np.zeros(len(call), dtype=np.int64)
    pinned = np.bincount(graph.after[kept], minlength=len(duration)) == 0
    return Plan(
        duration_ns=np.append(_whole(duration), none),
        earliest_ns=np.append(np.where(pinned, graph.start_ns, UNBOUND_NS), none + UNBOUND_NS),
        edges=Edges(
            before=np.concatenate((graph.before[kept], graph.arrival_task[owner], flows.task)),
            after=np.concatenate((graph.after[kept], flows.task, graph.transfer_task[owner])),
            delay_ns=np.concatenate((_whole(scenario.delay_ns[kept]), none, none)),
        ),
        flows=flows,
    )


def _flows(scenario: Scenario, call: Ints) -> Flows:
    """A flow for each of these calls, which carries its service through its rank's port."""
    job, transfers = scenario.job, scenario.transfers
    collective = job.run.calls["collective"].to_numpy()
    port = port_of(job.run.calls, transfers.scope[collective])[call]
    own = collective[call]
    predicted = (transfers.total_ns - transfers.lead_ns)[own]
    service = np.where(transfers.ratio[own] == 1, job.calibration.service.call_ns[call], predicted)
    return Flows(
        task=len(job.graph.duration_ns) + np.arange(len(call)),
        source=2 * port,
        destination=2 * port + 1,
        size_bytes=service * scenario.transfer_factor[own],
        latency_ns=_whole((transfers.lead_ns * scenario.transfer_factor)[own]),
        max_bytes_per_ns=np.ones(len(call)),
    )


def _whole(nanoseconds: Floats) -> Ints:
    return np.rint(nanoseconds).astype(np.int64)
