"""Where a finished run had the kind of congestion in which the fluid model differs from ns-3."""

from collections.abc import Iterator

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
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
    queue_ns = queues.flows["wait_integral"] / np.maximum(_sent_ns(run) - run.tail_ns, 1)
    yield (
        (queue_ns > 0) & _outlasts(run, transport, run.tail_ns + queue_ns),
        "would wait in queues that other flows keep up, and may take longer than shown.",
    )
    yield (
        (queues.flows["wire_bytes"] > queues.window_bytes)
        & _outlasts(run, transport, _round_trip_ns(run, transport)),
        f"may take longer than shown, as the window of {queues.window_bytes:,.0f} bytes is too "
        "small for their path.",
    )


def _first_hops(run: Run) -> Ints:
    return run.network.flows["first_hop"].astype(np.int64)


def _crossing(run: Run, links: Flags) -> Flags:
    return np.logical_or.reduceat(links[run.network.hop_link], _first_hops(run))


def _sent_ns(run: Run) -> Ints:
    """From each flow's first byte to its end."""
    task = run.tasks.flow_task
    return run.tasks.end_ns[task] - run.tasks.start_ns[task] - run.send_latency_ns


def _round_trip_ns(run: Run, transport: Transport) -> Ints:
    """With no queues. An ACK waits behind one packet on each link that also carries data."""
    packet_ns, first_hop = transport.framing.packet_ns, _first_hops(run)
    behind_data_ns = np.where(run.network.links["room"] > 0, packet_ns, 0)
    ack_wait_ns = np.add.reduceat(behind_data_ns[transport.hop_ack_link], first_hop)
    return np.asarray(run.tail_ns + packet_ns[run.network.hop_link[first_hop]] + ack_wait_ns)


def _outlasts(run: Run, transport: Transport, round_trip_ns: Floats | Ints) -> Flags:
    """A flow needs a round trip for each window of its bytes. Is that notably above its time?"""
    queues, sent_ns = transport.queues, _sent_ns(run)
    needed_ns = np.maximum(queues.flows["wire_bytes"] / queues.window_bytes, 1) * round_trip_ns
    return np.asarray(needed_ns - sent_ns > _NOTABLE_DELAY * (sent_ns + run.send_latency_ns))
