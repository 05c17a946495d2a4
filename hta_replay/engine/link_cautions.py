"""What neither network model does justice to, among the links that a run used."""

from collections.abc import Iterator

import numpy as np

from hta_replay.arrays import Flags
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.framing import link_speeds
from hta_replay.fabric.model import Fabric

_FAIR_ROUNDING = 0.05


def link_cautions(used: Flags, fabric: Fabric, conf: NetworkConf) -> Iterator[str]:
    if fabric.error_rate is not None and (lossy := (fabric.error_rate[used] > 0).sum()):
        yield f"{lossy:,} links in use have an error rate, but the model loses no packet."
    too_short = np.where(used, 1 - fabric.bytes_per_ns / link_speeds(fabric, conf).capacity, 0)
    if too_short.max(initial=0) > _FAIR_ROUNDING:
        yield (
            "As in ns-3, a packet's time on a link is rounded down to whole ns. At "
            f"{fabric.bits_per_s[too_short.argmax()] / 1e9:g} Gbps that makes it "
            f"{too_short.max():.0%} too short. A larger PACKET_PAYLOAD_SIZE lessens this."
        )
