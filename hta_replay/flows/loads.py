"""How long a pattern keeps the busiest NVLink and the busiest NIC, were all links healthy."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.fabric.model import Fabric, NodeKind
from hta_replay.flows.layout import Layout
from hta_replay.flows.pattern import Pattern


class Load(NamedTuple):
    """Times are for each byte of the full buffer, at the links' full rate."""

    crosses: Flags  # by flow: it leaves its domain
    local_ns: float
    network_ns: float
    local_gbps: float


def load_of(pattern: Pattern, layout: Layout, fabric: Fabric) -> Load:
    hardware = fabric.hardware
    is_gpu = fabric.node_kind == NodeKind.GPU
    rank = np.cumsum(is_gpu) - 1
    ends = np.stack((pattern.source, pattern.destination))
    domain = rank[ends] // max(hardware.gpus_per_domain, hardware.gpus_per_host)
    crosses = is_gpu[ends].all(axis=0) & (domain[0] != domain[1])
    nics = min(hardware.nics_per_host, hardware.gpus_per_host)
    network = _busiest(rank[ends] * nics // hardware.gpus_per_host, pattern.share * crosses)
    if layout.mesh:
        local, local_rate = pattern.share[~crosses].max(initial=0), _link_rate(fabric)
    else:
        local = _busiest(ends, pattern.share * ~crosses * is_gpu[ends])
        local_rate = _gpu_rate(fabric, NodeKind.NVSWITCH)
    network_rate = _gpu_rate(fabric, NodeKind.SWITCH)
    # Where a host's GPUs have no links of their own, they talk through their NICs.
    local_ns = local / (local_rate or network_rate or np.inf)
    network_ns = network / (network_rate or local_rate or np.inf)
    return Load(crosses, float(local_ns), network_ns, local_rate)


def _busiest(ends: Ints, share: Floats) -> float:
    """The most that any end sends, or receives."""
    both = zip(ends, np.broadcast_to(share, ends.shape), strict=True)
    return max(float(np.bincount(end, weights, minlength=1).max()) for end, weights in both)


def _links_from_gpus(fabric: Fabric, to: NodeKind) -> Flags:
    kind = fabric.node_kind
    links: Flags = (kind[fabric.link_from] == NodeKind.GPU) & (kind[fabric.link_to] == to)
    return links


def _link_rate(fabric: Fabric) -> float:
    return float(fabric.bytes_per_ns[_links_from_gpus(fabric, NodeKind.GPU)].max(initial=0))


def _gpu_rate(fabric: Fabric, to: NodeKind) -> float:
    """Of the best-connected GPU, so that no flow is paced below what its links allow."""
    links = _links_from_gpus(fabric, to)
    return float(np.bincount(fabric.link_from[links], fabric.bytes_per_ns[links]).max(initial=0))
