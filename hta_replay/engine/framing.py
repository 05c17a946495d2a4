"""What packets make of a flow: headers, ns-3's truncated packet times, and its time alone."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.compiled import inlined, lean
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.plan import Flows
from hta_replay.fabric.model import Fabric, NodeKind
from hta_replay.fabric.routing import find_routes

FASTEST_BITS_PER_S = 1e15  # any packet takes 0 ns from here on
_NO_TIME_NS = 1e-6  # stands for a packet time that is cut to 0


class Framing(NamedTuple):
    # By link
    bits_per_s: Floats
    latency_ns: Ints
    packet_ns: Ints  # of a full packet
    ack_ns: Ints
    capacity: Floats  # bytes per ns, in full packets
    # By flow, with headers
    packets: Ints
    last_packet_bytes: Ints
    wire_bytes: Floats
    max_rate: Floats


class LinkSpeeds(NamedTuple):
    bits_per_s: Floats
    packet_ns: Ints
    capacity: Floats
    is_trunk: Flags


def whole_rates(bits_per_s: Floats) -> Ints:
    return np.clip(bits_per_s, 1, FASTEST_BITS_PER_S).round().astype(np.int64)


def link_speeds(fabric: Fabric, conf: NetworkConf) -> LinkSpeeds:
    """A trunk's packet time is too short to round, so it gains as much as the NICs that feed it."""
    bits_per_s = np.array(fabric.bits_per_s, dtype=np.float64)
    full_bytes = conf.payload_bytes + conf.header_bytes
    capacity = full_bytes / np.maximum(8e9 * full_bytes // bits_per_s, _NO_TIME_NS)
    is_trunk = np.zeros(len(capacity), dtype=bool)
    if fabric.trunk_switch is not None:
        above = (fabric.link_from == fabric.trunk_switch) | (fabric.link_to == fabric.trunk_switch)
        nics = ~above & (fabric.node_kind[fabric.link_to] == NodeKind.SWITCH)
        nic = np.argmax(bits_per_s * nics)
        is_trunk = above & (bits_per_s > bits_per_s[nic])
        capacity[is_trunk] = bits_per_s[is_trunk] / bits_per_s[nic] * capacity[nic]
        bits_per_s[is_trunk] = np.ceil(8e9 * capacity[is_trunk])
    packet_ns = (8e9 * full_bytes // bits_per_s).astype(np.int64)
    return LinkSpeeds(bits_per_s, packet_ns, capacity, is_trunk)


def frame(flows: Flows, fabric: Fabric, conf: NetworkConf) -> Framing:
    bits_per_s, packet_ns, capacity, _ = link_speeds(fabric, conf)
    size = np.maximum(np.ceil(flows.size_bytes), 1).astype(np.int64)  # ns-3 sends 0 bytes as 1
    packets = -(-size // conf.payload_bytes)
    wire_bytes = (size + packets * conf.header_bytes).astype(np.float64)
    return Framing(
        bits_per_s=bits_per_s,
        latency_ns=np.array(fabric.latency_ns, dtype=np.int64),
        packet_ns=packet_ns,
        ack_ns=(8e9 * conf.ack_bytes // bits_per_s).astype(np.int64),
        capacity=capacity,
        packets=packets,
        last_packet_bytes=size - (packets - 1) * conf.payload_bytes + conf.header_bytes,
        wire_bytes=wire_bytes,
        max_rate=flows.max_bytes_per_ns * (wire_bytes / size),
    )


def ideal_times(flows: Flows, start_ns: Ints, fabric: Fabric, conf: NetworkConf) -> Ints:
    """Each flow's time alone on the path that it takes if released at its task's `start_ns`."""
    order = np.argsort(start_ns[flows.task], kind="stable")
    flows = Flows._make(column[order] for column in flows)
    routes = find_routes(fabric, flows.source, flows.destination)
    alone = np.empty(len(order), dtype=np.int64)
    framing = frame(flows, fabric, conf)
    _time_all(framing, routes.first_hop, routes.hop_link, routes.hop_ack_link, alone)
    ideal = np.empty_like(alone)
    ideal[order] = flows.latency_ns + alone
    return ideal


@lean
def _time_all(framing: Framing, first_hop: Ints, links: Ints, ack_links: Ints, out: Ints) -> None:
    for flow in range(len(out)):
        hops = slice(first_hop[flow], first_hop[flow + 1])
        sending, tail = time_alone(framing, flow, links[hops], ack_links[hops])
        out[flow] = sending + tail


@inlined
def time_alone(framing: Framing, flow: int, links: Ints, ack_links: Ints) -> tuple[int, int]:
    """The time that a lone flow sends for, and the tail from then until its last ACK is back."""
    total, capacity = _pipeline_ns(framing, flow, links), np.inf
    for link in links:
        total += framing.latency_ns[link]
        capacity = min(capacity, framing.capacity[link])
    for link in ack_links:
        total += framing.latency_ns[link] + framing.ack_ns[link]
    size, max_rate = framing.wire_bytes[flow], framing.max_rate[flow]
    return int(size / min(capacity, max_rate) + 0.5), total - int(size / capacity + 0.5)


@inlined
def _pipeline_ns(framing: Framing, flow: int, links: Ints) -> int:
    """Store and forward: the last packet, which may be short, waits for the others at some link."""
    packets, first_packet, slowest, end = framing.packets[flow], 0, 0, 0
    for link in links:
        first_packet += framing.packet_ns[link]
        slowest = max(slowest, framing.packet_ns[link])
        others_gone = first_packet + (packets - 2) * slowest if packets > 1 else 0
        last_packet = int(8e9 * framing.last_packet_bytes[flow] / framing.bits_per_s[link])
        end = max(end, others_gone) + last_packet
    return end
