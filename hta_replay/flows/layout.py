"""`Layout`: how a group's ranks lie in NVLink domains, which NCCL calls nodes."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Ints, by_key
from hta_replay.fabric.model import Fabric, NodeKind


class Layout(NamedTuple):
    """A member is a place in `ranks`. Without NVLink, a host counts as a domain."""

    ranks: Ints  # ascending
    domain: Ints  # by member, counted from 0
    first: Ints  # by domain: its first member
    members: Ints  # by domain: how many it has
    gpus_per_host: int
    mesh: bool = False  # each pair in a domain has a link of its own
    switches: Ints = np.zeros((0, 0), dtype=np.int64)  # [domain, k]: its NVSwitches' nodes

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def domains(self) -> int:
        return len(self.members)

    @property
    def widest(self) -> int:
        return int(self.members.max())


def lay_out(ranks: Ints, gpus_per_host: int, gpus_per_domain: int) -> Layout:
    """`ranks` are distinct and ascending."""
    begins = np.diff(ranks // max(gpus_per_host, gpus_per_domain), prepend=-1) > 0
    first = np.flatnonzero(begins)
    count = np.diff(first, append=len(ranks))
    return Layout(ranks, np.cumsum(begins) - 1, first, count, gpus_per_host)


def layout_on(fabric: Fabric, ranks: Ints) -> Layout:
    hardware = fabric.hardware
    layout = lay_out(np.unique(ranks), hardware.gpus_per_host, hardware.gpus_per_domain)
    nodes = fabric.gpu_nodes[layout.ranks]
    leads = nodes[layout.first]
    links = np.flatnonzero(np.isin(fabric.link_from, leads))
    reaches = fabric.node_kind[fabric.link_to[links]]
    up = links[reaches == NodeKind.NVSWITCH]
    first, order = by_key(np.searchsorted(leads, fabric.link_from[up]), layout.domains)
    switches = fabric.link_to[up[order]][first[:-1, None] + np.arange(np.diff(first).min())]
    linked = fabric.link_to[fabric.node_kind[fabric.link_from] == NodeKind.NVSWITCH]
    if not np.isin(nodes, linked).all():  # a member that has lost its NVLink rules out NVLS
        switches = switches[:, :0]
    return layout._replace(
        mesh=not switches.size and bool((reaches == NodeKind.GPU).any()), switches=switches
    )
