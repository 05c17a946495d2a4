"""The window and base round trip that ns-3 gives all flows: the largest of any two GPUs."""

import numpy as np

from hta_replay.arrays import Floats, Ints
from hta_replay.compiled import compiled
from hta_replay.engine.framing import whole_rates
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.routing import Router

_MOST_LINK_VISITS = 50_000_000
_LIKENESS_HOPS = 6


def window_and_rtt(fabric: Fabric, router: Router, payload: int) -> tuple[int, int]:
    """In bytes and ns. Both are 0 if no two GPUs are joined."""
    gpus, rate = fabric.gpu_nodes, whole_rates(fabric.bits_per_s)
    if len(gpus) * len(rate) > _MOST_LINK_VISITS:
        gpus = gpus[np.unique(_surroundings(fabric)[gpus], return_index=True)[1]]
    link_rtt_ns = 2 * fabric.latency_ns + payload * 8_000_000_000 // rate
    bit_ns, rtt_ns = _largest(router, gpus, link_rtt_ns, rate.astype(np.float64))
    return int(bit_ns / 8e9), rtt_ns


def _surroundings(fabric: Fabric) -> Ints:
    """A number for each node, the same for nodes that see the same links out to several hops."""
    link = _scrambled(_scrambled(fabric.bits_per_s.astype(np.int64)) + fabric.latency_ns)
    number = fabric.node_kind.astype(np.int64)
    for _ in range(_LIKENESS_HOPS):
        np.add.at(number, fabric.link_from, _scrambled(link + number[fabric.link_to]))
    return number


def _scrambled(numbers: Ints) -> Ints:
    mixed = numbers * 6364136223846793005
    return (mixed ^ mixed >> 29) * 1442695040888963407


@compiled
def _largest(router: Router, gpus: Ints, link_rtt_ns: Ints, rate: Floats) -> tuple[float, int]:
    """Rate times round trip, and round trip, over the paths that a breadth-first search finds."""
    nodes = len(router.is_gpu)
    seen_from, frontier = np.zeros(nodes, np.int64), np.zeros(nodes, np.int64)
    rtt_ns, slowest = np.zeros(nodes, np.int64), np.zeros(nodes, np.float64)
    most_bit_ns, most_rtt_ns = 0.0, 0
    for search, gpu in enumerate(gpus, 1):
        frontier[0], seen_from[gpu], rtt_ns[gpu], slowest[gpu] = gpu, search, 0, np.inf
        done, found = 0, 1
        while done < found:
            node, done = frontier[done], done + 1
            for place in range(router.first_out[node], router.first_out[node + 1]):
                link, other = router.out_link[place], router.out_node[place]
                if seen_from[other] == search:
                    continue
                seen_from[other] = search
                rtt_ns[other] = rtt_ns[node] + link_rtt_ns[link]
                slowest[other] = min(slowest[node], rate[link])
                if router.is_gpu[other]:
                    most_bit_ns = max(most_bit_ns, rtt_ns[other] * slowest[other])
                    most_rtt_ns = max(most_rtt_ns, rtt_ns[other])
                else:
                    frontier[found], found = other, found + 1
    return most_bit_ns, most_rtt_ns
