"""The algorithm and protocol for each size: as in NCCL, the allowed pair that costs least."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hta_replay.arrays import Floats, Ints
from hta_replay.fabric.model import Fabric, Hardware
from hta_replay.flows import constants
from hta_replay.flows.algorithms import ALGORITHMS, PAIRWISE, SPLIT, check_algorithm, pattern
from hta_replay.flows.constants import NETWORKS, gpu_of
from hta_replay.flows.costs import Method, cost_of
from hta_replay.flows.layout import Layout, layout_on
from hta_replay.flows.loads import load_of


class Choices(NamedTuple):
    """By size."""

    algorithm: NDArray[np.str_]
    protocol: NDArray[np.str_]


def choose(
    operation: str,
    ranks: Ints,
    size_bytes: Floats,
    fabric: Fabric,
    *,
    allow_nvls: bool = True,
    algorithm: str | None = None,
) -> Choices:
    """Like NCCL, this sees the hosts and not the network above them. `algorithm` forces one."""
    layout, hardware = layout_on(fabric, ranks), fabric.hardware
    sizes = np.asarray(size_bytes, dtype=np.float64)
    allowed = [algorithm] if algorithm else _algorithms(operation, layout, hardware, allow_nvls)
    check_algorithm(operation, allowed[0], layout, fabric)
    if allowed[0] in PAIRWISE or layout.size == 1:
        pieces = layout.size if operation in SPLIT else 1
        small = (sizes <= pieces * constants.PAIRWISE_LL_BYTES) & _has_ll(layout, hardware)
        return Choices(np.full(len(sizes), allowed[0]), np.where(small, "LL", "Simple"))
    methods, times = [], []
    for name in allowed:
        load = load_of(pattern(operation, name, ranks, fabric, stepwise=False), layout, fabric)
        for protocol in _protocols(name, layout, hardware):
            cost = cost_of(Method(operation, name, protocol), layout, load, hardware)
            methods.append((name, protocol))
            times.append(cost._replace(least_ns=0).latency_ns(sizes) + sizes * cost.ns_per_byte)
    return Choices(*np.array(methods)[np.argmin(times, axis=0)].T)


def _algorithms(operation: str, layout: Layout, hardware: Hardware, allow_nvls: bool) -> list[str]:
    """NCCL has no hierarchical ring, so that one runs only when it is asked for."""
    gpu, across = gpu_of(hardware), layout.domains > 1
    nvls = allow_nvls and gpu.nvls_efficiency and layout.switches.size and layout.members.min() > 2
    pxn = gpu.pxn and across and layout.widest > 1 and operation not in ("send", "recv")
    usable = {
        "ring": True,
        "tree": True,
        "nvls": nvls and not across,
        "nvls_tree": nvls and across,
        "pat": across and layout.widest == 1,
        "direct": not pxn,
        "pxn": pxn,
    }
    return [name for name in ALGORITHMS.get(operation, ["ring"]) if usable.get(name)]


def _protocols(algorithm: str, layout: Layout, hardware: Hardware) -> list[str]:
    if algorithm not in ("ring", "tree", "hierarchical") or not _has_ll(layout, hardware):
        return ["Simple"]
    ll128 = gpu_of(hardware).nvlink and (layout.domains == 1 or NETWORKS[hardware.network].ll128)
    return ["LL", "LL128", "Simple"] if ll128 else ["LL", "Simple"]


def _has_ll(layout: Layout, hardware: Hardware) -> bool:
    """Both LL protocols need writes to land in order, which EFA gives only from Hopper on."""
    early = hardware.gpu.upper() in ("V100", "A100")
    return not (early and hardware.network == "efa" and layout.domains > 1)
