"""Flow records as a `Plan`: task `r` is row `r`, and after them comes a gate for each layer."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.engine.plan import Edges, Flows, Plan
from hta_replay.engine.tasks import first_flows, unstarted_tasks
from hta_replay.fabric.model import Fabric
from hta_replay.flows.dependencies import MAY_BE_RANKS, Depends, Waits
from hta_replay.flows.records import FlowRecords, first_set

LONGEST_RUN_NS = 2**53  # 104 days; a float holds every nanosecond up to here
_MOST_COUNTED = 2**61  # bytes or nanoseconds, with room to spare in an int64
_LONGEST_CYCLE_SHOWN = 6


def flow_rows(records: FlowRecords) -> Ints:
    """By ascending id, which is the order in which flows that start together are sent."""
    rows = np.flatnonzero(records.is_flow)
    return rows[np.argsort(records.numbers("flow_id")[rows])]


def running_order(records: FlowRecords, rows: Ints, waits: Waits) -> Ints:
    """Positions in `rows`. Flows that start in the order of memory take fewer cache misses.

    That order is known only where no flow waits for anything but its delay.
    """
    layers = records.numbers("layer")[rows]
    if len(waits.before) or (layers != layers[:1]).any():
        return np.arange(len(rows))
    return np.argsort(records.numbers("relative_delay_ns")[rows], kind="stable")


def plan_flows(
    records: FlowRecords, rows: Ints, ends: Ints, waits: Waits, send_latency_ns: int
) -> Plan:
    """Every edge into a row carries its delay, which thus counts from the last of them."""
    layer, layers = pd.factorize(records.numbers("layer")[rows], sort=True)
    gate = len(records.table) + layer  # opens when this layer has finished
    later = layer > 0
    before = np.concatenate((waits.before, rows, gate[later] - 1))
    after = np.concatenate((waits.after, gate, rows[later]))
    at_gates = np.zeros(len(layers), dtype=np.int64)
    delay = np.append(records.numbers("relative_delay_ns"), at_gates)
    return Plan(
        duration_ns=np.append(records.numbers("duration_ns") * ~records.is_flow, at_gates),
        earliest_ns=delay,
        edges=Edges(before, after, delay[after]),
        flows=Flows(
            task=rows,
            source=np.ascontiguousarray(ends[:, 0]),
            destination=np.ascontiguousarray(ends[:, 1]),
            size_bytes=np.maximum(records.numbers("size_bytes")[rows], 1).astype(np.float64),
            latency_ns=np.full(len(rows), send_latency_ns),
            max_bytes_per_ns=np.full(len(rows), np.inf),
        ),
    )


def check_finishes(plan: Plan, records: FlowRecords, fabric: Fabric, depends: Depends) -> None:
    """Refuse a cycle or too long a run, from a trial with every flow at the top speed."""
    flows, duration = plan.flows, plan.duration_ns.copy()
    if flows.size_bytes.sum() / fabric.bytes_per_ns.min(initial=1) > _MOST_COUNTED:
        problem = "with the other flows, it is more than can be counted on the slowest link."
        largest = flows.task[flows.size_bytes.argmax()]
        raise records.origin.error(largest, f"{problem} Check the units of sizes and speeds.")
    sending_ns = flows.latency_ns + flows.size_bytes / fabric.bytes_per_ns.max(initial=1)
    duration[flows.task] = np.minimum(sending_ns, LONGEST_RUN_NS)
    no_flows = Flows(*(column[:0] for column in flows))  # type: ignore[arg-type]
    tasks = unstarted_tasks(plan._replace(duration_ns=duration, flows=no_flows))
    first_flows(tasks)
    if tasks.waits_for.any():
        cycle = _a_cycle(plan.edges, tasks.waits_for > 0)
        remedy = MAY_BE_RANKS if depends == "prev-ids" else "Remove one of these waits."
        raise records.origin.error(cycle[0], f"{_describe(cycle, records)} {remedy}")
    if (row := first_set(tasks.end_ns[: len(records.table)] >= LONGEST_RUN_NS)) is not None:
        problem = "it would finish after more than 104 days. Check the sizes, delays and durations."
        raise records.origin.error(row, problem)


def _a_cycle(edges: Edges, stuck: Flags) -> Ints:
    """From its lowest task on; each waits for the next, and the last for the first."""
    waits_for = np.arange(len(stuck))
    unmet = stuck[edges.before]
    waits_for[edges.after[unmet]] = edges.before[unmet]
    walk = np.array([stuck.argmax()])
    while len(walk) <= 2 * len(stuck):  # doubles each time, until it has gone round twice
        walk, waits_for = np.append(walk, waits_for[walk]), waits_for[waits_for]
    cycle = walk[np.flatnonzero(walk == walk[-1])[-2] : -1]
    return np.roll(cycle, -cycle.argmin())


def _describe(cycle: Ints, records: FlowRecords) -> str:
    ids = records.numbers("flow_id")
    members = ids[cycle[cycle < len(ids)]]
    shown = [*map(str, members[:_LONGEST_CYCLE_SHOWN])]
    if hidden := len(members) - len(shown):
        shown.append(f"{hidden:,} more")
    text = f"a cycle, in which each id waits for the next: {' -> '.join(shown)} -> {members[0]}."
    if (place := first_set(cycle >= len(ids))) is None:
        return text
    gated = cycle[place - 1]
    layer = records.numbers("layer")[gated]
    return f"{text} Flow {ids[gated]} waits because its layer, {layer}, follows the earlier ones."
