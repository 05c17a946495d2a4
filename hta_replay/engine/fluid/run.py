"""Set up a fluid run, drive its loop in slices, and gather the schedule."""

import numpy as np

from hta_replay.arrays import Floats, Ints
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.fluid.agenda import empty_agenda
from hta_replay.engine.fluid.budget import Budget
from hta_replay.engine.fluid.cautions import cautions
from hta_replay.engine.fluid.loop import Run, Transport, advance
from hta_replay.engine.fluid.meter import link_use, new_meter, take_rows
from hta_replay.engine.fluid.network import Network, empty_network
from hta_replay.engine.fluid.queues import empty_queues
from hta_replay.engine.framing import frame
from hta_replay.engine.plan import LinkUse, Plan, Schedule, Watch
from hta_replay.engine.tasks import free_first, refuse_cycle, unstarted_tasks
from hta_replay.errors import InputError
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.routing import build_router, find_routes, first_hops

_SLICE_WORK_A_FLOW = 20
_SLICE_WORK = (1_000_000, 20_000_000)  # least and most


def run_fluid(plan: Plan, fabric: Fabric, conf: NetworkConf | None, watch: Watch) -> Schedule:
    run, transport = _over_packets(plan, fabric, conf) if conf else _over_pipes(plan, fabric)
    flows = run.network.flows
    size_bytes = flows["bytes_left"].copy()
    use = _drive(run, transport, watch, size_bytes)
    _refuse_stall(run.network, fabric)
    refuse_cycle(run.tasks)
    hop_bytes = np.repeat(size_bytes, flows["hops"])
    link_bytes = np.bincount(run.network.hop_link, hop_bytes, minlength=len(fabric.link_from))
    return Schedule(
        start_ns=run.tasks.start_ns,
        end_ns=run.tasks.end_ns,
        ideal_ns=run.send_latency_ns + run.sending_ns + run.tail_ns,
        link_bytes=link_bytes.astype(np.float64),
        link_use=use,
        cautions=tuple(cautions(run, transport, fabric, conf)) if transport and conf else (),
        slack=float(run.network.state["slack"]),
    )


def _over_pipes(plan: Plan, fabric: Fabric) -> tuple[Run, None]:
    """Paths go by the flows' order in the plan, so that a caller can know them in advance."""
    flows, capacity = plan.flows, fabric.bytes_per_ns
    routes = find_routes(fabric, flows.source, flows.destination)
    network = empty_network(routes.first_hop, flows.size_bytes, flows.max_bytes_per_ns, capacity)
    network.hop_link[:], network.flows["routed"] = routes.hop_link, True
    slowest = np.minimum.reduceat(capacity[routes.hop_link], routes.first_hop[:-1])
    with np.errstate(all="ignore"):  # a flow that never ends is refused after the run
        exact_ns = flows.size_bytes / np.minimum(slowest, flows.max_bytes_per_ns)
        sending_ns = (exact_ns + 0.5).astype(np.int64)
    return _new_run(plan, network, sending_ns, routes.latency_ns), None


def _over_packets(plan: Plan, fabric: Fabric, conf: NetworkConf) -> tuple[Run, Transport]:
    router = build_router(fabric, plan.flows.source, plan.flows.destination)
    framing = frame(plan.flows, fabric, conf)
    first_hop = first_hops(router, fabric)
    network = empty_network(first_hop, framing.wire_bytes, framing.max_rate, framing.capacity)
    queues = empty_queues(fabric, router, conf, framing)
    run = _new_run(plan, network, *np.zeros((2, len(network.flows)), dtype=np.int64))
    return run, Transport(router, framing, np.zeros_like(network.hop_link), queues)


def _new_run(plan: Plan, network: Network, sending_ns: Ints, tail_ns: Ints) -> Run:
    latency_ns = np.array(plan.flows.latency_ns, dtype=np.int64)
    tasks = unstarted_tasks(plan)
    firsts = tasks.freed[: free_first(tasks)]
    return Run(
        tasks,
        empty_agenda(len(latency_ns)),
        network,
        firsts=firsts[np.argsort(tasks.start_ns[tasks.flow_task[firsts]])],
        least_latency_ns=int(latency_ns.min()) if len(latency_ns) else 0,
        send_latency_ns=latency_ns,
        sending_ns=sending_ns,
        tail_ns=tail_ns,
    )


def _drive(
    run: Run, transport: Transport | None, watch: Watch, size_bytes: Floats
) -> LinkUse | None:
    """Between slices Python hears Ctrl-C, reports progress and decides on slack."""
    network, state = run.network, run.network.state
    meter = new_meter(watch.bin_ns, len(network.links))
    budget = Budget(len(size_bytes))
    slice_work = int(np.clip(_SLICE_WORK_A_FLOW * len(size_bytes), *_SLICE_WORK))
    rows, done, until_work = [], False, slice_work
    while not done:
        done = advance(run, transport, meter, until_work)
        if state["work"] >= until_work:  # a full meter also ends a slice, and must change no rate
            until_work = int(state["work"]) + slice_work
            if transport and not done:
                state["slack"] = budget.review(int(state["work"]), int(state["passages"]))
        rows.append(take_rows(meter))
        if watch.on_progress:
            watch.on_progress(1.0 if done else _share_sent(network, size_bytes))
    return link_use(meter, network, rows) if watch.bin_ns > 0 else None


def _refuse_stall(network: Network, fabric: Fabric) -> None:
    if (stalled := np.flatnonzero(network.links["sending"])).size:
        link = stalled[network.links["capacity"][stalled].argmin()]
        raise InputError(
            f"Flows from node {fabric.link_from[link]} to node {fabric.link_to[link]} would take "
            "over a century. Check their sizes and the links' speeds."
        )


def _share_sent(network: Network, size_bytes: Floats) -> float:
    flows = network.flows
    since = flows["rate"] @ (network.state["now_ns"] - flows["since_ns"])
    return float(np.clip(1 - (flows["bytes_left"].sum() - since) / max(size_bytes.sum(), 1), 0, 1))
