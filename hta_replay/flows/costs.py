"""NCCL's time for a collective under one algorithm and protocol, on a network that never blocks."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Floats
from hta_replay.collectives.names import bus_factor
from hta_replay.fabric.model import NETWORK_LATENCY_NS, Hardware
from hta_replay.flows import constants
from hta_replay.flows.algorithms import PAIRWISE, SPLIT, laps_of
from hta_replay.flows.constants import NETWORKS, PROTOCOLS, gpu_of
from hta_replay.flows.layout import Layout
from hta_replay.flows.loads import Load
from hta_replay.flows.rings import CHAINS

_RING, _TREE = 0, 1


class Method(NamedTuple):
    operation: str
    algorithm: str
    protocol: str


class Cost(NamedTuple):
    """A call takes `latency_ns(size) + size * ns_per_byte`."""

    local_bytes: float  # of a link's capacity that one byte of payload takes
    network_bytes: float
    ns_per_byte: float
    hops_ns: float  # the latency of an empty call
    ramp_ns: float  # filling the pipeline takes the geometric mean of this and the transfer
    overlaps: bool  # the hops hide behind a long transfer
    least_ns: float

    def latency_ns(self, size_bytes: Floats) -> Floats:
        """All that is not transfer at the full rate: hops, and filling the pipeline."""
        transfer = size_bytes * self.ns_per_byte
        total = np.hypot(self.hops_ns, transfer) if self.overlaps else self.hops_ns + transfer
        total += np.sqrt(self.ramp_ns * transfer)
        latency: Floats = np.maximum(total, self.least_ns) - transfer
        return latency


def cost_of(
    method: Method,
    layout: Layout,
    load: Load,
    hardware: Hardware,
    path_ns: float = 2 * NETWORK_LATENCY_NS,
) -> Cost:
    """`path_ns` is the latency of the links between two domains."""
    local, network = _efficiencies(method, layout, load, hardware)
    links_ns = max(load.local_ns / local, load.network_ns / network)
    hops_us = _hops_us(method, layout, hardware, path_ns / 1e3)
    cycles = method.algorithm == "ring" and method.operation not in CHAINS
    return Cost(
        local_bytes=1 / local,
        network_bytes=1 / network,
        ns_per_byte=max(links_ns, _software_ns_per_byte(method, layout, hardware)),
        hops_ns=hops_us * 1e3,
        ramp_ns=_ramp_us(method, layout, hardware, hops_us) * 1e3,
        overlaps=cycles and method.protocol == "Simple" and layout.domains > 1,
        least_ns=gpu_of(hardware).least_us * 1e3,
    )


def _efficiencies(
    method: Method, layout: Layout, load: Load, hardware: Hardware
) -> tuple[float, float]:
    gpu, network = gpu_of(hardware), NETWORKS[hardware.network].efficiency
    local = gpu.link_efficiency
    if method.algorithm.startswith("nvls"):
        local = gpu.nvls_efficiency or local
    if load.local_gbps == constants.SIMAI_NVLINK_GBPS:
        local = min(local / constants.SIMAI_NVLINK_SHARE, 1)
    if hardware.nics_per_host < hardware.gpus_per_host:
        network *= constants.SHARED_NIC_EFFICIENCY
    if method.algorithm in constants.DEEP_TREE_EFFICIENCY:
        local *= constants.TREE_EFFICIENCY
        network *= constants.DEEP_TREE_EFFICIENCY[method.algorithm] if layout.domains > 2 else 1
    both = PROTOCOLS[method.protocol].payload
    if method.algorithm == "pat":
        both *= constants.PAT_EFFICIENCY
    elif method.algorithm in PAIRWISE:
        both *= constants.PAIRWISE_EFFICIENCY
    return local * both, network * both


def _ramp_us(method: Method, layout: Layout, hardware: Hardware, hops_us: float) -> float:
    if method.algorithm == "nvls":
        return constants.NVLS_RAMP_US * layout.size
    if method.algorithm == "ring" or method.algorithm in PAIRWISE:
        return 0 if method.protocol == "LL" else gpu_of(hardware).ramp_us
    return constants.TREE_RAMP * hops_us


def _software_ns_per_byte(method: Method, layout: Layout, hardware: Hardware) -> float:
    """Limits that faster links would not lift."""
    gpu = gpu_of(hardware)
    if method.algorithm.startswith("nvls"):
        return 1 / gpu.nvls_gbps
    if method.protocol != "LL" or method.algorithm in PAIRWISE:
        return 0
    across_gbps = NETWORKS[hardware.network].ll_gbps[layout.domains > 2]
    bus_gbps = across_gbps if layout.domains > 1 else gpu.ll_gbps
    passes = 2 if method.algorithm == "tree" else _passes(method.operation, layout.size)
    return passes / bus_gbps


def _passes(operation: str, size: int) -> float:
    return bus_factor("all_reduce" if operation == "barrier" else operation, size)


def _hops_us(method: Method, layout: Layout, hardware: Hardware, wire_us: float) -> float:
    protocol, network = PROTOCOLS[method.protocol], NETWORKS[hardware.network]
    simple = method.protocol == "Simple"
    local = protocol.nvlink_hop_us if gpu_of(hardware).nvlink else protocol.pcie_hop_us
    nic_us = wire_us + network.latency_us * (2 if simple else 1)
    remote = [hop + nic_us for hop in protocol.network_hop_us]
    post_us = network.post_us * (3 if simple else 1) if layout.domains > 1 else 0
    laps, levels = laps_of(method.operation), layout.domains.bit_length() - 1
    crossings = layout.domains - 1
    match method.algorithm:
        case "tree":
            hops = 2 * ((layout.widest - 1) * local[_TREE] + levels * remote[_TREE])
            return protocol.base_us[_TREE] + hops
        case "nvls" | "nvls_tree":
            return constants.NVLS_US + 2 * levels * (constants.NVLS_TREE_HOP_US + nic_us)
        case "pat":
            hops = levels * remote[_TREE] + layout.size * constants.PAT_RANK_US
        case "hierarchical":
            hops = laps * (local[_RING] * (layout.widest > 1) + crossings * remote[_TREE])
        case "ring" if method.operation in CHAINS:
            hops = (layout.size - layout.domains) * local[_RING] + crossings * remote[_RING]
        case "ring":
            # With one member in each domain, nothing hides the network's latency.
            outer = max(remote[_TREE if layout.widest == 1 else _RING], post_us)
            inner = max(local[_RING], post_us)
            hops = laps * ((layout.size - layout.domains) * inner + crossings * outer)
        case _:
            near = int(layout.members.min())
            posts_us = (near - 1) * constants.LOCAL_POST_US + (layout.size - near) * post_us
            hops = remote[_TREE] if crossings else local[_RING]
            hops += posts_us if method.operation in SPLIT else post_us
    return protocol.base_us[_RING] + hops
