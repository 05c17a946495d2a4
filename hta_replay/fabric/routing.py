"""Shortest paths, with the same ECMP choice as SimAI's ns-3 makes for the same flow."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Ints, by_key
from hta_replay.compiled import compiled
from hta_replay.fabric.model import Fabric, NodeKind

DESTINATION_PORT = 100
_FIRST_SOURCE_PORT = 10_000
_FIRST_ADDRESS = 0x0B000001
_NIC_SEED = 0x8BADF00D
_UNREACHED = 255
_WORD = 0xFFFFFFFF


class Router(NamedTuple):
    # By node
    is_gpu: Flags
    is_nvswitch: Flags
    first_out: Ints
    table_row: Ints  # in `hops_to`, for the ends of flows
    # The links out of each node, by descending neighbour
    out_link: Ints
    out_node: Ints
    hops_to: Ints  # [row of the destination, node]
    # By flow, and by ordered pair of ends
    source: Ints
    destination: Ints
    pair: Ints
    ports_taken: Ints


def build_router(fabric: Fabric, source: Ints, destination: Ints) -> Router:
    """For one run of flows between these nodes."""
    nodes = len(fabric.node_kind)
    # Of parallel links, only the last carries traffic.
    keys = fabric.link_from * nodes + (nodes - 1 - fabric.link_to)
    out_link = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    ends = np.union1d(source, destination).astype(np.int64)
    table_row = np.full(nodes, -1)
    table_row[ends] = np.arange(len(ends))
    pairs, pair = np.unique(source * nodes + destination, return_inverse=True)
    router = Router(
        is_gpu=fabric.node_kind == NodeKind.GPU,
        is_nvswitch=fabric.node_kind == NodeKind.NVSWITCH,
        first_out=by_key(fabric.link_from[out_link], nodes)[0],
        table_row=table_row,
        out_link=out_link,
        out_node=fabric.link_to[out_link],
        hops_to=np.full((len(ends), nodes), _UNREACHED, dtype=np.uint8),
        source=np.array(source, dtype=np.int64),
        destination=np.array(destination, dtype=np.int64),
        pair=pair,
        ports_taken=np.zeros(len(pairs), dtype=np.int64),
    )
    _measure_distances(router, ends)
    return router


def hop_counts(router: Router) -> Ints:
    """Of each flow's path, whichever it takes. 0 if it has none, or ends where it starts."""
    hops = router.hops_to[router.table_row[router.destination], router.source].astype(np.int64)
    return np.where(hops == _UNREACHED, 0, hops)


@compiled
def route_flow(router: Router, flow: int, data_links: Ints, ack_links: Ints) -> None:
    """Call once a flow, in order of release, which decides its source port and so its paths.

    Fills as many places of both arrays as the flow has hops.
    """
    port = (_FIRST_SOURCE_PORT + router.ports_taken[router.pair[flow]]) & 0xFFFF
    router.ports_taken[router.pair[flow]] += 1
    source, destination = router.source[flow], router.destination[flow]
    _walk(router, source, destination, port | DESTINATION_PORT << 16, data_links)
    _walk(router, destination, source, DESTINATION_PORT | port << 16, ack_links)


@compiled
def route_all(router: Router, first_hop: Ints) -> Ints:
    """The data links of all flows in a row, as if they were released in order."""
    links = np.empty(first_hop[-1], dtype=np.int64)
    unused = np.empty(_UNREACHED, dtype=np.int64)
    for flow in range(len(router.source)):
        route_flow(router, flow, links[first_hop[flow] :], unused)
    return links


@compiled
def _walk(router: Router, source: int, destination: int, ports: int, links: Ints) -> None:
    hops = router.hops_to[router.table_row[destination]]
    node = source
    for hop in range(hops[source]):
        places = range(router.first_out[node], router.first_out[node + 1])
        nearer = nvswitches = 0
        for place in places:
            other = router.out_node[place]
            if hops[other] == hops[node] - 1 and (other == destination or not router.is_gpu[other]):
                nearer += 1
                nvswitches += router.is_nvswitch[other]
        seed = _NIC_SEED if router.is_gpu[node] else node
        choice = flow_hash(source, destination, ports, seed) % (nvswitches or nearer)
        for place in places:
            other = router.out_node[place]
            if hops[other] == hops[node] - 1 and (other == destination or not router.is_gpu[other]):
                choice -= not nvswitches or router.is_nvswitch[other]
                if choice < 0:
                    links[hop] = router.out_link[place]
                    node = other
                    break


@compiled
def flow_hash(source: int, destination: int, ports: int, seed: int) -> int:
    """MurmurHash3 (x86, 32 bits) of the two addresses and ports; no library's runs under numba."""
    state = seed
    for word in _FIRST_ADDRESS + 256 * source, _FIRST_ADDRESS + 256 * destination, ports:
        mixed = _rotate(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        state = (_rotate(state ^ mixed, 13) * 5 + 0xE6546B64) & _WORD
    state ^= 12  # the key's length in bytes
    state = (state ^ state >> 16) * 0x85EBCA6B & _WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & _WORD
    return state ^ state >> 16


@compiled
def _rotate(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _WORD


@compiled
def _measure_distances(router: Router, ends: Ints) -> None:
    """Breadth first from each end; every cable runs both ways."""
    for row in range(len(ends)):
        hops = router.hops_to[row]
        hops[ends[row]] = 0
        frontier = [ends[row]]
        for node in frontier:
            for other in router.out_node[router.first_out[node] : router.first_out[node + 1]]:
                if hops[other] == _UNREACHED and hops[node] + 1 < _UNREACHED:
                    hops[other] = hops[node] + 1
                    if not router.is_gpu[other]:
                        frontier.append(other)


class Routes(NamedTuple):
    """The hops of flow `f` are `first_hop[f]` to `first_hop[f + 1]`, from source to destination."""

    first_hop: Ints
    hop_flow: Ints
    hop_link: Ints
    latency_ns: Ints  # of each flow's whole path


def find_routes(fabric: Fabric, source: Ints, destination: Ints) -> Routes:
    """The paths that these flows take if they are released in this order."""
    router = build_router(fabric, source, destination)
    hops = hop_counts(router)
    if not hops.all():
        flow = hops.argmin()
        raise ValueError(f"The fabric has no path from node {source[flow]} to {destination[flow]}.")
    first_hop = np.append(0, np.cumsum(hops))
    hop_flow, hop_link = np.repeat(np.arange(len(hops)), hops), route_all(router, first_hop)
    latency = np.bincount(hop_flow, fabric.latency_ns[hop_link], minlength=len(hops))
    return Routes(first_hop, hop_flow, hop_link, latency.astype(np.int64))
