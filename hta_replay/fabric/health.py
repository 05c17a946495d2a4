"""Where a fabric is weak: oversubscribed tiers, slow links, and GPUs that are cut off."""

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.fabric.infer import carrying_links, node_roles
from hta_replay.fabric.model import Fabric, NodeKind, Role
from hta_replay.fabric.names import NodeNames


def cable_tiers(role: Ints, ends: Ints) -> Ints:
    """For pairs of nodes, a number for the two roles; `divmod(tier, len(Role))` gives them back."""
    lower, upper = np.sort(role[ends], axis=1).T
    return np.asarray(lower * len(Role) + upper)


def oversubscription(fabric: Fabric) -> dict[Role, float]:
    """Bandwidth down over bandwidth up, at the worst switch of each role that has links up."""
    role, link = node_roles(fabric), carrying_links(fabric)
    node, rate = fabric.link_from[link], fabric.bits_per_s[link]
    downward = role[fabric.link_to[link]] < role[node]
    down, up = (np.bincount(node, rate * way, minlength=len(role)) for way in (downward, ~downward))
    return {
        each: float((down[switches] / up[switches]).max())
        for each in Role
        if each > Role.GPU and (switches := (role == each) & (up > 0)).any()
    }


def healthy_rates(fabric: Fabric) -> Floats:
    """By cable. Where they are not stated, the commonest rate of each tier."""
    if fabric.healthy_bits_per_s is not None:
        return fabric.healthy_bits_per_s[::2]
    healthy = fabric.bits_per_s[::2].copy()
    tier = cable_tiers(node_roles(fabric), fabric.link_from.reshape(-1, 2))
    for each in np.unique(tier):
        rates, counts = np.unique(healthy[tier == each], return_counts=True)
        healthy[tier == each] = rates[counts == counts.max()][-1]
    return healthy


def unreachable_gpus(fabric: Fabric) -> Ints:
    """The ranks that are off the network with the most GPUs, and lack a path to some GPU."""
    is_gpu, gpus, nodes = fabric.node_kind == NodeKind.GPU, fabric.gpu_nodes, len(fabric.node_kind)
    # GPUs don't forward, so a path crosses one island of switches, or none.
    island = _islands(fabric, ~is_gpu)
    own = is_gpu[fabric.link_from]
    gpu, next_to = np.divmod(
        np.unique(fabric.link_from[own] * nodes + island[fabric.link_to[own]]), nodes
    )
    to_gpu = is_gpu[next_to]
    members = np.bincount(next_to[~to_gpu], minlength=nodes)
    off = np.setdiff1d(gpus, gpu[~to_gpu & (next_to == members.argmax())])
    at_most = np.bincount(gpu, np.where(to_gpu, 1, members[next_to] - 1), minlength=nodes)
    lacking = at_most[off] < len(gpus) - 1
    for doubtful in np.flatnonzero(~lacking):  # counted twice where islands share a GPU
        its = gpu == off[doubtful]
        by_switches = gpu[np.isin(next_to, next_to[its & ~to_gpu])]
        reached = np.concatenate((by_switches, next_to[its & to_gpu], off[[doubtful]]))
        lacking[doubtful] = len(np.unique(reached)) < len(gpus)
    return np.searchsorted(gpus, off[lacking])


def why_no_path(fabric: Fabric, source: int, destination: int) -> str:
    names, failed = NodeNames(node_roles(fabric)), fabric.failed_cables
    one, other = (f"node {node} ({names.name(node)})" for node in (source, destination))
    cause = "Look for missing or failed links; a GPU does not forward."
    if len(own := failed[np.isin(failed, (source, destination)).any(axis=1)]):
        cause = (
            f"The link {'-'.join(map(names.name, own[0]))} has failed, and no GPU forwards for "
            "another. Restore it, or list it under slow_links."
        )
    return f"{fabric.name} has no path from {one} to {other}. {cause}"


def _islands(fabric: Fabric, forwards: Flags) -> Ints:
    """For each node, the lowest node that it reaches by links between forwarding nodes."""
    inner = forwards[fabric.link_from] & forwards[fabric.link_to]
    one, other = fabric.link_from[inner], fabric.link_to[inner]
    island = np.arange(len(forwards))
    while (island[one] != island[other]).any():
        np.minimum.at(island, island[one], island[other])
        while (island != island[island]).any():
            island = island[island]
    return island
