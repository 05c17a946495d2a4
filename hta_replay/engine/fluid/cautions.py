"""Where a finished run had the kind of congestion in which the fluid model differs from ns-3."""

from collections.abc import Iterator

import numpy as np

from hta_replay.arrays import Flags
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.fluid.loop import Run, Transport
from hta_replay.engine.link_cautions import link_cautions
from hta_replay.fabric.model import Fabric, NodeKind

_NOTABLE_DELAY = 0.15  # of a flow's time
_REMEDY = "Use --model packet for their times."


def cautions(run: Run, transport: Transport, fabric: Fabric, conf: NetworkConf) -> Iterator[str]:
    if not len(run.tail_ns):
        return
    for touched, what in _congestion(run, transport, fabric, conf):
        if touched.any():
            yield f"{touched.sum():,} of {len(touched):,} flows {what} {_REMEDY}"
    yield from link_cautions(run.network.links["room"] > 0, fabric, conf)
    if slack := run.network.state["slack"]:
        yield (
            f"To save time, the fluid model let full links idle by up to {slack * 100:g}%. Flows "
            "that share links can be slower by about that much on average."
        )


def _congestion(
    run: Run, transport: Transport, fabric: Fabric, conf: NetworkConf
) -> Iterator[tuple[Flags, str]]:
    queues = transport.queues
    if conf.congestion_control == "hpcc":
        switched = _crossing(run, fabric.node_kind[fabric.link_from] == NodeKind.SWITCH)
        yield (
            switched & (queues.flows["wire_bytes"] > queues.window_bytes),
            "are long enough for HPCC to slow them, even when alone; the fluid model has no HPCC.",
        )
    else:
        yield (
            queues.flows["marking_ns"] > 0,
            "pass a queue above its ECN threshold, where DCQCN shares less evenly than the fluid "
            "model does.",
        )
    yield (
        _crossing(run, queues.ports["has_paused"]),
        "pass a port whose queue can set off PFC pauses, which the fluid model leaves out.",
    )
    yield (
        _delayed(run, transport),
        "would wait in queues that other flows keep up, and may take longer than shown.",
    )


def _crossing(run: Run, links: Flags) -> Flags:
    first_hop = run.network.flows["first_hop"].astype(np.int64)
    return np.logical_or.reduceat(links[run.network.hop_link], first_hop)


def _delayed(run: Run, transport: Transport) -> Flags:
    """A flow needs a round trip for each window of its bytes, queues both ways included."""
    queues, task = transport.queues, run.tasks.flow_task
    time_ns = run.tasks.end_ns[task] - run.tasks.start_ns[task]
    after_latency_ns = time_ns - run.send_latency_ns
    sending_ns = np.maximum(after_latency_ns - run.tail_ns, 1)
    wait_ns = queues.flows["wait_integral"] / sending_ns
    round_trips = np.maximum(queues.flows["wire_bytes"] / queues.window_bytes, 1)
    needed_ns = round_trips * (run.tail_ns + wait_ns)
    return np.asarray((wait_ns > 0) & (needed_ns - after_latency_ns > _NOTABLE_DELAY * time_ns))
