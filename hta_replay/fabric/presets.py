"""Common machines and networks by name, and which one a device's name suggests."""

import re
from typing import NamedTuple

from hta_replay.fabric.model import NETWORK_LATENCY_NS


class Topology(NamedTuple):
    """How NICs are joined. Without `nics_per_leaf`, a leaf is as wide as it needs to be."""

    name: str
    by_rail: bool = False  # a leaf takes the same NIC of many hosts, not all NICs of a few
    nics_per_leaf: int | None = None
    spines: int | None = None  # None: as many as `oversubscription` asks for
    uplink_gbit: float | None = None
    oversubscription: float | None = None
    leaves_per_pod: int | None = None  # more than one pod needs core switches
    leaf_sets: int = 1  # each NIC is split evenly over one leaf of each set
    planes: int = 1  # with 2, each set of leaves has its own half of the spines
    template_gpus: int | None = None  # the size of SimAI's template, if this is one


RAILS = Topology("rails", by_rail=True)
ONE_SWITCH = Topology("switch")
_LEAF_SPINE = (
    Topology("spectrum-x", True, 64, 64, template_gpus=4096),
    Topology("hpn-single-plane", True, 128, 120, leaf_sets=2, template_gpus=15360),
    Topology("hpn-dual-plane", True, 128, 120, leaf_sets=2, planes=2, template_gpus=15360),
    Topology("dcn-single-tor", False, 64, 8, template_gpus=512),
    Topology("dcn-dual-tor", False, 128, 8, leaf_sets=2, template_gpus=512),
    Topology("fat-tree", False, 32, leaves_per_pod=32),
)
TOPOLOGIES = {topology.name: topology for topology in (RAILS, ONE_SWITCH, *_LEAF_SPINE)}


class Preset(NamedTuple):
    """Rates are for one direction; vendors quote NVLink with both directions added."""

    name: str
    gpu: str
    gpus_per_host: int
    nvlink_gbit: float  # from a GPU to its domain's switch or, in a mesh, to each other GPU
    nic_gbit: float
    network: str = "ib"
    mesh: bool = False
    hosts_per_domain: int = 1
    nics: int | None = None  # of a host; None is one for each GPU
    latency_ns: int = NETWORK_LATENCY_NS
    topology: Topology = RAILS

    @property
    def gpus_per_domain(self) -> int:
        return self.gpus_per_host * self.hosts_per_domain

    @property
    def nics_per_host(self) -> int:
        return self.gpus_per_host if self.nics is None else self.nics


# By a pattern for the device's name. The first that is found decides.
_MACHINES = {
    r"(?i)pcie": Preset("pcie", "PCIe", 8, 200, 100),
    r"GB300": Preset("gb300-nvl72", "GB300", 4, 7200, 800, hosts_per_domain=18),
    r"GB200": Preset("gb200-nvl72", "GB200", 4, 7200, 400, hosts_per_domain=18),
    r"B[23]00": Preset("dgx-b200", "B200", 8, 7200, 400),
    r"GH200": Preset("gh200", "GH200", 4, 1200, 200, "slingshot", mesh=True),
    r"H200": Preset("dgx-h200", "H200", 8, 3600, 400),
    r"H100": Preset("dgx-h100", "H100", 8, 3600, 400),
    r"A100": Preset("dgx-a100", "A100", 8, 2400, 200),
    r"V100": Preset("dgx-v100", "V100", 8, 1200, 100),
    r"MI3\d\d": Preset("mi300x", "MI300X", 8, 512, 400, "roce", mesh=True),
}
ETHERNET = Preset("ethernet", "", 1, 200, 10, "tcp", nics=1, topology=ONE_SWITCH)
# On the server of SimAI's templates, whose NVLink rate is the 80% of an H100's that NCCL reaches.
_NETWORKS = (Preset(each.name, "H100", 8, 2880, 400, "roce", topology=each) for each in _LEAF_SPINE)
PRESETS = {preset.name: preset for preset in (*sorted(_MACHINES.values()), ETHERNET, *_NETWORKS)}


def preset_for(device: str) -> Preset:
    found = (preset for pattern, preset in _MACHINES.items() if re.search(pattern, device))
    return next(found, PRESETS["pcie"])
