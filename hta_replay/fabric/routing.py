"""The links that traffic takes between two endpoints: a shortest path."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Ints, by_key, spread
from hta_replay.compiled import compiled
from hta_replay.fabric.model import Fabric

_UNREACHED = -1


class Routes(NamedTuple):
    """The hops of flow `f` are `first_hop[f]` to `first_hop[f + 1]`, from source to destination."""

    first_hop: Ints
    hop_flow: Ints
    hop_link: Ints
    latency_ns: Ints  # of each flow's whole path


class _Wiring(NamedTuple):
    endpoints: int
    link_from: Ints
    link_to: Ints
    first_incoming: Ints
    incoming: Ints


def find_routes(fabric: Fabric, source: Ints, destination: Ints) -> Routes:
    # Sorted by destination, so that one search serves all the pairs that share it.
    pairs, pair_of_flow = np.unique(destination * fabric.nodes + source, return_inverse=True)
    incoming = by_key(fabric.link_to, fabric.nodes)
    wiring = _Wiring(fabric.endpoints, fabric.link_from, fabric.link_to, *incoming)
    lengths, links = _paths(wiring, pairs % fabric.nodes, pairs // fabric.nodes)
    if not lengths.all():
        to, start = divmod(int(pairs[lengths.argmin()]), fabric.nodes)
        raise ValueError(f"The fabric has no path from node {start} to node {to}.")
    hop_flow, place = spread(lengths[pair_of_flow])
    hop_link = links[(np.cumsum(lengths) - lengths)[pair_of_flow][hop_flow] + place]
    latency = np.bincount(hop_flow, fabric.latency_ns[hop_link], minlength=len(source))
    first_hop = np.append(0, np.cumsum(lengths[pair_of_flow]))
    return Routes(first_hop, hop_flow, hop_link, latency.astype(np.int64))


@compiled
def _paths(wiring: _Wiring, source: Ints, destination: Ints) -> tuple[Ints, Ints]:
    """Each pair's number of hops (0 without a path), and all their links in a row."""
    lengths = np.zeros(len(source), dtype=np.int64)
    next_link = np.empty(len(wiring.first_incoming) - 1, dtype=np.int64)
    links = []
    for pair in range(len(source)):
        if pair == 0 or destination[pair] != destination[pair - 1]:
            _point_toward(wiring, destination[pair], next_link)
        node = source[pair]
        while next_link[node] != _UNREACHED:
            links.append(next_link[node])
            lengths[pair] += 1
            node = wiring.link_to[next_link[node]]
    return lengths, np.array(links)


@compiled
def _point_toward(wiring: _Wiring, destination: int, next_link: Ints) -> None:
    """Fill in each node's first link on the way to `destination`, breadth first."""
    next_link.fill(_UNREACHED)
    frontier = [destination]
    for node in frontier:
        for place in range(wiring.first_incoming[node], wiring.first_incoming[node + 1]):
            link = wiring.incoming[place]
            sender = wiring.link_from[link]
            if sender != destination and next_link[sender] == _UNREACHED:
                next_link[sender] = link
                if sender >= wiring.endpoints:
                    frontier.append(sender)
