"""What a bare list of links says about the nodes and the machines."""

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.fabric.model import Fabric, Hardware, NodeKind, Role


def node_roles(fabric: Fabric) -> Ints:
    """Where they are not stated, each tier is the switches next to the tier below."""
    if fabric.node_role is not None:
        return fabric.node_role
    role = np.where(fabric.node_kind == NodeKind.GPU, Role.GPU, Role.NVSWITCH)
    unplaced = fabric.node_kind == NodeKind.SWITCH
    nic = unplaced & _inside_a_host(fabric)
    role[nic] = Role.NIC
    unplaced &= ~nic
    placed = nic | (role == Role.GPU)
    for tier in Role.LEAF, Role.SPINE:
        reached = unplaced & np.isin(np.arange(len(role)), fabric.link_to[placed[fabric.link_from]])
        role[reached] = tier
        placed, unplaced = reached, unplaced & ~reached
    role[unplaced] = Role.CORE
    return role


def _inside_a_host(fabric: Fabric) -> Flags:
    """A shared NIC: its GPUs are of one host, and much nearer than anything else that it joins."""
    nodes, is_gpu = len(fabric.node_kind), fabric.node_kind == NodeKind.GPU
    host = (np.cumsum(is_gpu) - 1) // fabric.hardware.gpus_per_host
    down = is_gpu[fabric.link_from]

    def extreme(pick: np.ufunc, which: Flags, values: Ints) -> Floats:
        result = np.full(nodes, np.nan)
        pick.at(result, fabric.link_to[which], values[which])
        return result

    hosts, latency = host[fabric.link_from], fabric.latency_ns
    one_host = extreme(np.fmin, down, hosts) == extreme(np.fmax, down, hosts)
    near = 10 * extreme(np.fmax, down, latency) < extreme(np.fmin, ~down, latency)
    return np.asarray(one_host & near)


def infer_hardware(fabric: Fabric) -> Hardware:
    """Fills in the domain and the NICs from the links that carry traffic, for a typical host."""
    role, nodes = node_roles(fabric), len(fabric.node_kind)
    link = carrying_links(fabric)
    near, far = fabric.link_from[link], fabric.link_to[link]

    def links_by_node(near_role: Role, far_role: Role) -> Ints:
        return np.bincount(near[(role[near] == near_role) & (role[far] == far_role)], minlength=1)

    domain = max(
        links_by_node(Role.NVSWITCH, Role.GPU).max(), links_by_node(Role.GPU, Role.GPU).max() + 1
    )
    # The links from one GPU or shared NIC to several leaves count as the ports of one NIC.
    outward = np.isin(role[near], (Role.GPU, Role.NIC)) & (role[far] == Role.LEAF)
    rates = np.bincount(near[outward], fabric.bits_per_s[link][outward], minlength=nodes)
    rates = np.sort(rates[rates > 0])
    hosts = -(-len(fabric.gpu_nodes) // fabric.hardware.gpus_per_host)
    return fabric.hardware._replace(
        gpus_per_domain=int(domain),
        nics_per_host=-(-len(rates) // hosts),
        nic_gbit=float(rates[len(rates) // 2] / 1e9) if len(rates) else 0,
    )


def carrying_links(fabric: Fabric) -> Ints:
    """Of parallel links, only the last carries traffic."""
    pair = fabric.link_from * len(fabric.node_kind) + fabric.link_to
    return np.sort(len(pair) - 1 - np.unique(pair[::-1], return_index=True)[1])
