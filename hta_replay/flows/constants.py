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
_BLACKWELL = Gpu(0.76, 282, 28, 16, nvls_efficiency=0.615, nvls_gbps=490)
GPUS = {
    "V100": Gpu(0.85, 39, 20, 8),
    **dict.fromkeys(("A100", "A800"), Gpu(0.78, 40, 30, 16)),
    **dict.fromkeys(("H100", "H200", "H800", "H20"), _HOPPER),
    "GH200": Gpu(0.77, 141, 18, 8),
    **dict.fromkeys(("B200", "B300", "GB200", "GB300"), _BLACKWELL),
    **dict.fromkeys(("MI300X", "MI325X"), Gpu(0.71, 100, 25, 4, pxn=False)),
    "PCIE": Gpu(0.8, 20, 18, 8, nvlink=False, pxn=False),
}
_OTHER_GPU = _HOPPER._replace(nvls_efficiency=0)


class Network(NamedTuple):
    efficiency: float
    latency_us: float  # that the NICs add to each hop, beyond the links' own; twice under Simple
    post_us: float  # to hand one message to the NIC; three times under Simple
    ll_gbps: tuple[float, float] = 39, 20.4  # as `Gpu.ll_gbps`, across two domains and across more
    ll128: bool = True


NETWORKS = {
    "ib": Network(0.96, 0.5, 1),
    "roce": Network(0.95, 3, 1),
    "efa": Network(0.96, 20, 4, ll_gbps=(12, 8)),
    "slingshot": Network(0.93, 0.5, 9, ll_gbps=(2, 2), ll128=False),
    "tcp": Network(0.94, 30, 10, ll_gbps=(2, 2), ll128=False),
}

# The networks on which each GPU has a measured table; "" is one domain.
MEASURED_ON = {
    "A100": ("", "roce", "efa", "slingshot"),
    "H100": ("", "ib"),
    "GH200": ("slingshot",),
    "GB200": ("",),
}

# What one GPU's PCIe link carries. Those on a Grace CPU, and Blackwell's, outrun any NIC of theirs.
PCIE_GBIT = {"V100": 128, "A100": 256, "A800": 256}
PCIE_GBIT |= dict.fromkeys(("H100", "H200", "H800", "H20", "MI300X", "MI325X"), 512)

# SimAI's topologies state an H100's NVLink as this share of its rate, with the losses taken off.
SIMAI_NVLINK_GBPS, SIMAI_NVLINK_SHARE = 360, 0.8
SHARED_NIC_EFFICIENCY = 0.85
PAIRWISE_EFFICIENCY = 0.95
LOCAL_POST_US = 0.4  # for each peer in the domain
PAIRWISE_LL_BYTES = 16 << 10
TREE_EFFICIENCY = 0.92  # on NVLink
DEEP_TREE_EFFICIENCY = {"tree": 0.75, "nvls_tree": 0.94}  # on the network, beyond two domains
PAT_EFFICIENCY = 0.75
PAT_RANK_US = 2.8
NVLS_US = 25
NVLS_TREE_HOP_US = 20.9
TREE_RAMP = 0.8  # as `Gpu.ramp_us`, in units of the latency
NVLS_RAMP_US = 2.5  # the same, for each rank


def gpu_of(hardware: Hardware) -> Gpu:
    return GPUS.get(hardware.gpu.upper(), _OTHER_GPU)
