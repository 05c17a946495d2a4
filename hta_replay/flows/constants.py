"""What NCCL makes of each kind of GPU and network. docs/collectives.md says where each is from."""

import math
from typing import NamedTuple

from hta_replay.fabric.model import Hardware


class Protocol(NamedTuple):
    """Pairs are (ring, tree), in microseconds."""

    payload: float  # of the bytes on the wire
    base_us: tuple[float, float]
    nvlink_hop_us: tuple[float, float]
    pcie_hop_us: tuple[float, float]
    network_hop_us: tuple[float, float]


PROTOCOLS = {
    "LL": Protocol(4 / 8, (6.6, 6.8), (0.6, 0.6), (1.0, 1.0), (2.7, 5.0)),
    "LL128": Protocol(120 / 128, (14, 14), (1.9, 1.25), (2.5, 1.9), (4.0, 8.5)),
    "Simple": Protocol(1, (8.4, 8.4), (3.4, 4.0), (5.7, 4.0), (14, 14)),
}


class Gpu(NamedTuple):
    link_efficiency: float  # the share of NVLink's rate that a ring reaches
    ll_gbps: float  # the most bus bandwidth under LL, in one domain
    least_us: float  # of any call: the host's time to issue it
    ramp_us: float  # a ring loses the geometric mean of this and its transfer time
    nvls_efficiency: float = 0  # 0 where the switch can't sum
    nvls_gbps: float = math.inf  # the most buffer that the switch sums in a second
    nvlink: bool = True  # without it, no LL128 and no PXN
    pxn: bool = True


_HOPPER = Gpu(0.81, 141, 18, 8, nvls_efficiency=0.69)
_BLACKWELL = Gpu(0.76, 282, 25, 16, nvls_efficiency=0.605, nvls_gbps=490)
GPUS = {
    "V100": Gpu(0.85, 39, 20, 8),
    **dict.fromkeys(("A100", "A800"), Gpu(0.775, 50, 30, 12)),
    **dict.fromkeys(("H100", "H200", "H800", "H20"), _HOPPER),
    "GH200": Gpu(0.77, 141, 18, 8),
    **dict.fromkeys(("B200", "B300", "GB200", "GB300"), _BLACKWELL),
    **dict.fromkeys(("MI300X", "MI325X"), Gpu(0.71, 100, 25, 4, pxn=False)),
    "PCIE": Gpu(0.8, 20, 18, 8, nvlink=False, pxn=False),
}
_OTHER_GPU = _HOPPER._replace(nvls_efficiency=0)


class Network(NamedTuple):
    efficiency: float
    latency_us: float  # that NIC and switches add to each hop; twice under Simple
    post_us: float  # to hand one message to the NIC; three times under Simple
    ll128: bool = True


NETWORKS = {
    "ib": Network(0.96, 2.5, 1),
    "roce": Network(0.95, 5, 1),
    "efa": Network(0.96, 20, 3),
    "slingshot": Network(0.93, 1.5, 9, ll128=False),
    "tcp": Network(0.9, 30, 10, ll128=False),
}

LL_NETWORK_GBPS = 39, 20.4  # across two domains, and across more
SHARED_NIC_EFFICIENCY = 0.85
PAIRWISE_EFFICIENCY = 0.95
PAIRWISE_LL_BYTES = 16 << 10
TREE_EFFICIENCY = 0.92, 0.75  # up to two domains, and across more
PAT_EFFICIENCY = 0.75
PAT_RANK_US = 2.8
NVLS_US = 25
NVLS_TREE_HOP_US = 20.9
TREE_RAMP = 0.8  # as `Gpu.ramp_us`, in units of the latency
RING_OVERLAP = 1.5  # a ring takes this norm of its latency and its transfer time


def gpu_of(hardware: Hardware) -> Gpu:
    return GPUS.get(hardware.gpu.upper(), _OTHER_GPU)
