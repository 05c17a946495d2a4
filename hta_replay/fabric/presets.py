"""Fabrics of common machines, and which one a device's name suggests."""

import re
from typing import NamedTuple

import numpy as np

from hta_replay.fabric.model import Cables, Fabric, Hardware, NodeKind, wire

_LOCAL_LATENCY_NS = 25
_NETWORK_LATENCY_NS = 500


class Preset(NamedTuple):
    """Rates are in GB/s for one GPU and one direction; vendors quote both directions added."""

    name: str
    device_pattern: str
    gpus_per_host: int
    local_rate: float  # to the host's switch or, in a mesh, to each other GPU
    nic_rate: float
    mesh: bool = False


# The first pattern found in the device's name decides.
_GPU_PRESETS = (
    Preset("pcie", r"(?i)pcie", 8, 25, 12.5),
    Preset("gb200", r"GB[23]00", 4, 900, 50),
    Preset("dgx-b200", r"B[23]00", 8, 900, 50),
    Preset("dgx-h200", r"H200", 8, 450, 50),
    Preset("dgx-h100", r"H100", 8, 450, 50),
    Preset("dgx-a100", r"A100", 8, 300, 25),
    Preset("dgx-v100", r"V100", 8, 150, 12.5),
    Preset("mi300x", r"MI3\d\d", 8, 64, 50, mesh=True),
    Preset("pcie", r"", 8, 25, 12.5),
)
ETHERNET = Preset("ethernet", r"", 1, 0, 1.25)


def preset_for(device: str) -> Preset:
    return next(preset for preset in _GPU_PRESETS if re.search(preset.device_pattern, device))


def build_fabric(preset: Preset, hosts: int) -> Fabric:
    """Hosts on a rail-optimized network: a NIC for each GPU, and a spine that never blocks.

    GPU `g` of host `h` is the endpoint `h * preset.gpus_per_host + g`.
    """
    per_host = preset.gpus_per_host
    gpus = np.arange(hosts * per_host)
    host, rail = np.divmod(gpus, per_host)
    first_rail_switch = len(gpus) + hosts
    rail_switches = first_rail_switch + np.arange(per_host)
    spine = first_rail_switch + per_host
    local, nic = preset.local_rate * 8e9, preset.nic_rate * 8e9
    cables = [
        Cables(gpus, first_rail_switch + rail, nic, _NETWORK_LATENCY_NS),
        Cables(rail_switches, spine, hosts * nic, _NETWORK_LATENCY_NS),
    ]
    if preset.mesh:
        for distance in range(1, per_host):
            lower = gpus[rail + distance < per_host]
            cables.append(Cables(lower, lower + distance, local, _LOCAL_LATENCY_NS))
    elif per_host > 1:
        cables.append(Cables(gpus, len(gpus) + host, local, _LOCAL_LATENCY_NS))
    node_kind = np.repeat(list(NodeKind), [len(gpus), hosts, per_host + 1])
    hardware = Hardware("", per_host, per_host, per_host, preset.nic_rate * 8)
    return wire(preset.name, hardware, node_kind, *cables)
