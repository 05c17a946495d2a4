"""Replay flow records on a fabric, with no trace at hand."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd

from hta_replay.engine.conf import SEND_LATENCY_NS, NetworkConf, read_conf
from hta_replay.engine.plan import Plan, Schedule, Watch
from hta_replay.engine.run import Model, run_plan
from hta_replay.errors import InputError, TraceWarning
from hta_replay.fabric.model import Fabric
from hta_replay.flows import notices
from hta_replay.flows.dependencies import Depends, find_waits
from hta_replay.flows.ends import FabricSpec, place_flows
from hta_replay.flows.fields import MAX_AMOUNT, check_values
from hta_replay.flows.files import read_flows
from hta_replay.flows.link_use import choose_bin_ns, link_capacity, link_totals, use_over_time
from hta_replay.flows.planning import check_finishes, flow_rows, plan_flows, running_order
from hta_replay.flows.records import FlowRecords


@dataclass(frozen=True, eq=False)
class Simulation:
    """docs/simulate.md lists the tables' columns."""

    makespan_ns: int  # from time 0 to the end of the last flow or kernel
    model: Model
    flows: pd.DataFrame = field(repr=False)
    kernels: pd.DataFrame = field(repr=False)
    links: pd.DataFrame = field(repr=False)
    link_use: pd.DataFrame | None = field(repr=False)
    fabric: Fabric = field(repr=False)
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    def _repr_html_(self) -> str:
        from hta_replay.report.html.notebook import simulation_html

        return simulation_html(self)


def simulate(
    flows: FlowRecords | str | os.PathLike[str],
    fabric: FabricSpec,
    *,
    conf: NetworkConf | str | os.PathLike[str] | None = None,
    model: Model = "fluid",
    depends: Depends = "parents",
    send_latency_ns: int = SEND_LATENCY_NS,
    link_use: bool = False,
    bin_ns: int | None = None,
    on_progress: Callable[[str, float], None] | None = None,
) -> Simulation:
    """Each flow waits for its layer, for what it `depends` on, and then for its delay.

    `conf` is a SimAI.conf, and SimAI's shipped values if left out. `link_use` or a `bin_ns` asks
    for link use over time, which costs one more fluid run. `on_progress` hears a run's name and the
    share of it that is done. Each of the result's `warnings` is also issued as a `TraceWarning`.
    """
    _check_options(model, depends, send_latency_ns, bin_ns)
    if not isinstance(conf, NetworkConf):
        conf = NetworkConf() if conf is None else read_conf(Path(conf))
    if isinstance(flows, FlowRecords):
        check_values(flows)
    records = flows if isinstance(flows, FlowRecords) else read_flows(flows)
    rows = flow_rows(records)
    fabric, ends, renumbered = place_flows(records, rows, fabric)
    waits = find_waits(records, depends, len(fabric.node_kind))
    order = running_order(records, rows, waits)
    plan = plan_flows(records, rows[order], ends[order], waits, send_latency_ns)
    check_finishes(plan, records, fabric, depends)

    def run(name: str, model: Model, bin_ns: int) -> Schedule:
        watch = Watch(bin_ns, partial(on_progress, name) if on_progress else None)
        return run_plan(plan, fabric, conf, model, watch)

    bin_ns = choose_bin_ns(run("Sizing bins", "fluid", 0), bin_ns) if link_use or bin_ns else 0
    schedule = run("Simulating", model, bin_ns)
    use, capacity = schedule.link_use, link_capacity(fabric, conf)
    doubts = notices.input_notices(records, depends, waits, conf)
    found = (*schedule.cautions, *records.warnings, *renumbered, *doubts, *fabric.notices)
    for warning in found:
        warnings.warn(warning, TraceWarning, stacklevel=2)
    return Simulation(
        int(schedule.end_ns.max()),
        model,
        flows=_flow_times(records, plan, schedule),
        kernels=_kernel_times(records, schedule),
        links=link_totals(schedule, fabric, capacity),
        link_use=use_over_time(use, fabric, capacity, bin_ns) if use else None,
        fabric=fabric,
        assumptions=tuple(notices.assumptions(records, depends, model, conf, send_latency_ns)),
        warnings=found,
    )


def _check_options(model: str, depends: str, send_latency_ns: int, bin_ns: int | None) -> None:
    for name, value, choices in ("model", model, Model), ("depends", depends, Depends):
        if value not in get_args(choices):
            raise InputError(f"{name} is {value!r}; take one of {', '.join(get_args(choices))}.")
    for name, number, least in ("send_latency_ns", send_latency_ns, 0), ("bin_ns", bin_ns, 1):
        if number is not None and not (least <= number <= MAX_AMOUNT and number == int(number)):
            raise InputError(f"{name} is {number}; take a whole number from {least} to 10^15.")


def _flow_times(records: FlowRecords, plan: Plan, schedule: Schedule) -> pd.DataFrame:
    rows = plan.flows.task
    start, finish = schedule.start_ns[rows], schedule.end_ns[rows]
    columns = {
        "flow_id": records.numbers("flow_id")[rows],
        "start_ns": start,
        "finish_ns": finish,
        "ideal_ns": schedule.ideal_ns,
        "slowdown": np.maximum(finish - start, 1) / np.maximum(schedule.ideal_ns, 1),
        "src": plan.flows.source,
        "dst": plan.flows.destination,
        "size_bytes": records.numbers("size_bytes")[rows],
    }
    return pd.DataFrame(columns, copy=False).sort_values("flow_id", ignore_index=True)


def _kernel_times(records: FlowRecords, schedule: Schedule) -> pd.DataFrame:
    rows = np.flatnonzero(~records.is_flow)
    columns = {
        "flow_id": records.numbers("flow_id")[rows],
        "start_ns": schedule.start_ns[rows],
        "finish_ns": schedule.end_ns[rows],
        "src": records.numbers("src")[rows],
    }
    return pd.DataFrame(columns).sort_values("flow_id", ignore_index=True)
