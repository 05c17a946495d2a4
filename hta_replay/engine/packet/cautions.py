"""Where a finished run went beyond what ns-3 can do, or repeated a fault of ns-3's."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from hta_replay.arrays import Ints
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.link_cautions import link_cautions
from hta_replay.engine.packet import hpcc
from hta_replay.engine.packet.setup import shared_bytes
from hta_replay.engine.packet.state import Network
from hta_replay.fabric.model import Fabric


def cautions(net: Network, fabric: Fabric, conf: NetworkConf) -> Iterator[str]:
    yield from _buffers(net, fabric, conf)
    used = net.ports["sent_bytes"] > 0
    yield from link_cautions(used, fabric, conf)
    switch_rates = net.ports["rate"][used & net.ports["at_switch"] & ~net.ports["is_trunk"]]
    if conf.congestion_control == "hpcc":
        yield from _telemetry(net, switch_rates)
    elif conf.marks_ecn and (unlisted := _unlisted(switch_rates, conf.ecn_speeds)).size:
        yield (
            f"KMIN_MAP, KMAX_MAP and PMAX_MAP have no entry for ports of {_speeds(unlisted)}. "
            "These took the nearest listed speed's thresholds, scaled to their own."
        )


def _buffers(net: Network, fabric: Fabric, conf: NetworkConf) -> Iterator[str]:
    overflows = net.ports["overflows"]
    if overflows.any():
        yield (
            f"{overflows.sum():,} packets found a buffer full, most of all at node "
            f"{fabric.link_to[overflows.argmax()]}. They were kept, where ns-3 drops them and "
            "resends or stalls, so these times are too good. Raise BUFFER_SIZE."
        )
    shared = shared_bytes(fabric, conf)
    switches = np.unique(fabric.link_from[net.ports["at_switch"] & (net.ports["sent_bytes"] > 0)])
    if (short := switches[shared[switches] < 0]).size:
        yield (
            f"At {len(short):,} switches, such as node {short[0]}, the ports' PFC headroom alone "
            f"needs more than BUFFER_SIZE ({conf.buffer_mib} MiB). As in ns-3, they acted as if "
            f"they had gigabytes. Give {conf.buffer_mib - (shared[short].min() >> 20)} or more."
        )


def _telemetry(net: Network, switch_rates: Ints) -> Iterator[str]:
    if (unlisted := _unlisted(switch_rates, hpcc.PORT_RATES)).size:
        yield (
            f"ns-3's HPCC header can't name a port speed of {_speeds(unlisted)}. "
            "The true speed was used, so ns-3 would differ."
        )
    if net.senders["hops"].max(initial=0) - 1 > hpcc.MAX_SWITCHES:
        yield (
            f"Some paths have more switches than the {hpcc.MAX_SWITCHES} that ns-3's HPCC header "
            "holds. All were heard, so ns-3 would differ."
        )


def _unlisted(rates: Ints, listed: ArrayLike) -> Ints:
    return np.unique(rates[~np.isin(rates, listed)])


def _speeds(rates: Ints) -> str:
    named = ", ".join(f"{rate / 1e9:g}" for rate in rates[:4])
    return f"{named}{', ...' * (len(rates) > 4)} Gbps"
