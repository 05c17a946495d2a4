"""The network before its first event, and more room for it as the run needs."""

import numpy as np

from hta_replay.arrays import Floats, Ints
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.framing import FASTEST_BITS_PER_S, link_speeds, whole_rates
from hta_replay.engine.packet import state
from hta_replay.engine.packet.chance import seeded, streams_of_set_up
from hta_replay.engine.packet.link import FIRST_PORT_EVENT
from hta_replay.engine.packet.roster import SLOTS_PER_FLOW
from hta_replay.engine.packet.state import LONG_AGO, NEVER, PATH_END, PORT_FREE, Network
from hta_replay.engine.packet.switch import RESERVED_BYTES
from hta_replay.engine.packet.tables import Table, doubled, table
from hta_replay.engine.plan import UNBOUND_NS, Flows
from hta_replay.engine.window import window_and_rtt
from hta_replay.fabric.model import Fabric, NodeKind
from hta_replay.fabric.routing import Router, first_hops

_AMPLE_BYTES = 2**40  # no more is ever under way, and sums of it stay within 64 bits
_LEAST_SPARE_EVENTS = 1024
_WHEEL_BITS = 6, 16  # fewest and most


def empty_network(
    flows: Flows, fabric: Fabric, router: Router, conf: NetworkConf, bin_ns: int, seed: int
) -> Network:
    ports, hops = _ports(fabric, conf), np.diff(first_hops(router, fabric))
    packet_ns = max(conf.payload_bytes + conf.header_bytes, conf.ack_bytes) * 8e9 / ports["rate"]
    buckets = _wheel_length(packet_ns + fabric.latency_ns)
    stamps = hops.max(initial=0) if conf.congestion_control == "hpcc" else 0
    run = _globals(conf, *window_and_rtt(fabric, router, conf.payload_bytes))
    run["stamps_per_packet"] = stamps
    if bin_ns > 0:
        run["bin_ns"] = bin_ns
        run["use_rows_per_event"] = 2 * (packet_ns.max(initial=0) // bin_ns + 2)  # a frame too
    events = _own_events(len(ports), len(hops))
    return Network(
        globals=run,
        events=events,
        wheel=table(state.Bucket, buckets),
        occupied=np.zeros(buckets // 64, dtype=np.int64),
        distant=table(state.Distant, len(events)),
        ports=ports,
        buffers=_buffers(fabric, conf),
        senders=_senders(flows, hops, run["window_bytes"][0] if run["has_window"][0] else NEVER),
        slots=table(state.Slot, SLOTS_PER_FLOW * len(hops)),
        routes=np.full(1 + (2 * hops + 2).sum(), PATH_END, dtype=np.int32),
        stamps=table(state.Stamp, len(events) * stamps),
        last_stamps=table(state.Stamp, len(hops) * stamps),
        use=table(state.Use, 1),
        chance=seeded(streams_of_set_up(len(fabric.node_kind)), seed),
    )


def with_room(net: Network) -> Network:
    """The same network, with any table that is running out made longer."""
    run = net.globals
    while run["spare_events"][0] < _LEAST_SPARE_EVENTS:
        old = len(net.events)
        net = net._replace(
            events=doubled(net.events), distant=doubled(net.distant), stamps=doubled(net.stamps)
        )
        net.events["next"][old:] = np.append(np.arange(old + 1, 2 * old), run["spare_event"])
        run["spare_event"] = old
        run["spare_events"] += old
    while len(net.use) < run["use_rows"][0] + run["use_rows_per_event"][0]:
        net = net._replace(use=doubled(net.use))
    return net


def shared_bytes(fabric: Fabric, conf: NetworkConf) -> Ints:
    """What is left of each node's buffer once its ports have their own; can be negative."""
    own = np.bincount(fabric.link_to, _headroom(fabric) + RESERVED_BYTES, len(fabric.node_kind))
    return (conf.buffer_mib << 20) - own.astype(np.int64)


def _globals(conf: NetworkConf, window_bytes: int, rtt_ns: int) -> Table[state.Globals]:
    fields = [name for name in state.Globals.__annotations__ if hasattr(conf, name)]
    run = table(
        state.Globals,
        1,
        now=UNBOUND_NS,
        next_distant_ns=NEVER,
        window_bytes=min(max(window_bytes, 1), _AMPLE_BYTES),
        base_rtt_ns=max(rtt_ns, 1),
        hpcc=conf.congestion_control == "hpcc",
        **{name: getattr(conf, name) for name in fields},
    )
    run["has_window"] &= window_bytes > 0
    return run


def _wheel_length(hop_ns: Floats) -> int:
    """A power of two, if possible long enough that no packet's arrival is a distant event."""
    return 1 << int(np.clip(np.log2(1 + hop_ns.max(initial=0)) + 1, *_WHEEL_BITS))


def _own_events(links: int, flows: int) -> Table[state.Event]:
    """`NO_EVENT`, each link's `PORT_FREE`, and for each flow one that releases and starts it."""
    subject = np.arange(FIRST_PORT_EVENT + links + flows) - FIRST_PORT_EVENT
    return table(state.Event, len(subject), kind=PORT_FREE, subject=subject)


def _ports(fabric: Fabric, conf: NetworkConf) -> Table[state.Port]:
    speeds = link_speeds(fabric, conf)
    rate = whole_rates(speeds.bits_per_s)
    kmin, kmax, pmax = conf.ecn_thresholds(rate)
    first_gpu_rates = rate[np.isin(fabric.link_from, fabric.gpu_nodes[:1])]
    halvings = np.ceil(np.log2(rate / next(iter(first_gpu_rates), FASTEST_BITS_PER_S)))
    return table(
        state.Port,
        len(rate),
        rate=rate,
        is_trunk=speeds.is_trunk,
        latency_ns=fabric.latency_ns,
        ignores_pause=conf.acks_ignore_pause & (fabric.node_kind[fabric.link_from] == NodeKind.GPU),
        at_switch=fabric.node_kind[fabric.link_from] == NodeKind.SWITCH,
        into_switch=fabric.node_kind[fabric.link_to] == NodeKind.SWITCH,
        buffer=fabric.link_to,
        threshold_shift=3 - np.clip(halvings, 0, 3),
        headroom_limit=_headroom(fabric),
        kmin_bytes=kmin if conf.marks_ecn else np.inf,
        kmax_bytes=kmax,
        pmax=pmax,
        use_row=-1,
    )


def _headroom(fabric: Fabric) -> Ints:
    on_wire_bytes = whole_rates(fabric.bits_per_s) * fabric.latency_ns.astype(np.float64) / 8e9
    return 3 * np.minimum(on_wire_bytes, _AMPLE_BYTES).astype(np.int64)


def _buffers(fabric: Fabric, conf: NetworkConf) -> Table[state.Buffer]:
    shared = shared_bytes(fabric, conf)
    # ns-3 counts in 32 bits without a sign, so too small a buffer acts as one of nearly 4 GiB.
    free = np.where(shared < 0, np.maximum(shared + 2**32, 2**31), shared)
    return table(state.Buffer, len(free), shared_free_bytes=free)


def _senders(flows: Flows, hops: Ints, window_bytes: int) -> Table[state.Sender]:
    places = 2 * hops + 2
    return table(
        state.Sender,
        len(hops),
        size=np.maximum(np.ceil(flows.size_bytes), 1),
        window=window_bytes,
        hops=hops,
        first_place=1 + np.cumsum(places) - places,
        cap_ns_per_byte=1 / flows.max_bytes_per_ns,
        utilization=1,
        next_send_ns=LONG_AGO,
        cap_due_ns=LONG_AGO,
        timer_ns=NEVER,
        decrease_ns=NEVER,
        increase_ns=NEVER,
    )
