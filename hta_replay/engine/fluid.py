"""The fluid network model: the flows on a link share it max-min fairly, each up to its own cap.

A change recomputes only the flows that are joined to it through shared links.
"""

from heapq import heappush
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.compiled import compiled
from hta_replay.engine.plan import Flows
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.routing import Routes

Agenda = list[tuple[int, int, int]]  # a heap of (time, flow, the flow's version when entered)

_NONE = -1
_SAME_RATE = 1 + 1e-9


class Network(NamedTuple):
    # By flow
    first_hop: Ints
    max_rate: Floats
    rate: Floats
    bytes_left: Floats  # as of `rate_since_ns`
    rate_since_ns: Ints
    version: Ints  # rises with each change of rate, which outdates the flow's end in the agenda
    new_rate: Floats
    flow_gathered: Flags
    # By hop; the hops in use on a link form a doubly linked list
    hop_flow: Ints
    hop_link: Ints
    next_hop: Ints
    previous_hop: Ints
    # By link
    capacity: Floats
    head_hop: Ints
    spare: Floats
    sharers: Ints
    link_gathered: Flags


def empty_network(flows: Flows, routes: Routes, fabric: Fabric) -> Network:
    count, hops, links = len(flows.task), len(routes.hop_link), len(fabric.link_from)
    return Network(
        first_hop=routes.first_hop,
        max_rate=np.array(flows.max_bytes_per_ns, dtype=np.float64),
        rate=np.zeros(count),
        bytes_left=np.array(flows.size_bytes, dtype=np.float64),
        rate_since_ns=np.zeros(count, dtype=np.int64),
        version=np.zeros(count, dtype=np.int64),
        new_rate=np.zeros(count),
        flow_gathered=np.zeros(count, dtype=bool),
        hop_flow=routes.hop_flow,
        hop_link=routes.hop_link,
        next_hop=np.full(hops, _NONE),
        previous_hop=np.full(hops, _NONE),
        capacity=fabric.bytes_per_ns,
        head_hop=np.full(links, _NONE),
        spare=np.zeros(links),
        sharers=np.zeros(links, dtype=np.int64),
        link_gathered=np.zeros(links, dtype=bool),
    )


@compiled
def enter(network: Network, flow: int, touched: list[int]) -> None:
    for hop in range(network.first_hop[flow], network.first_hop[flow + 1]):
        link = network.hop_link[hop]
        head = network.head_hop[link]
        network.next_hop[hop] = head
        if head != _NONE:
            network.previous_hop[head] = hop
        network.head_hop[link] = hop
        _touch(network.link_gathered, link, touched)


@compiled
def leave(network: Network, flow: int, touched: list[int]) -> None:
    for hop in range(network.first_hop[flow], network.first_hop[flow + 1]):
        link = network.hop_link[hop]
        previous, following = network.previous_hop[hop], network.next_hop[hop]
        if previous == _NONE:
            network.head_hop[link] = following
        else:
            network.next_hop[previous] = following
        if following != _NONE:
            network.previous_hop[following] = previous
        _touch(network.link_gathered, link, touched)


@compiled
def reshare(network: Network, touched: list[int], now: int, agenda: Agenda) -> None:
    """Give new rates to the flows around the `touched` links, and enter their new ends."""
    flows = _gather(network, touched)
    _fill(network, flows, touched)
    for flow in flows:
        network.flow_gathered[flow] = False
        rate = network.new_rate[flow]
        if rate != network.rate[flow]:
            sent = network.rate[flow] * (now - network.rate_since_ns[flow])
            network.bytes_left[flow] = max(0.0, network.bytes_left[flow] - sent)
            network.rate[flow] = rate
            network.rate_since_ns[flow] = now
            network.version[flow] += 1
            end = now + round(network.bytes_left[flow] / rate)
            heappush(agenda, (end, flow, network.version[flow]))
    while touched:
        network.link_gathered[touched.pop()] = False


@compiled
def _touch(gathered: Flags, link: int, links: list[int]) -> None:
    if not gathered[link]:
        gathered[link] = True
        links.append(link)


@compiled
def _gather(network: Network, links: list[int]) -> list[int]:
    """All flows that can affect `links`, which grows to hold all links of those flows."""
    flows = []
    for link in links:
        network.spare[link] = network.capacity[link]
        network.sharers[link] = 0
        hop = network.head_hop[link]
        while hop != _NONE:
            network.sharers[link] += 1
            flow = network.hop_flow[hop]
            if not network.flow_gathered[flow]:
                network.flow_gathered[flow] = True
                flows.append(flow)
                for other in range(network.first_hop[flow], network.first_hop[flow + 1]):
                    _touch(network.link_gathered, network.hop_link[other], links)
            hop = network.next_hop[hop]
    return flows


@compiled
def _fill(network: Network, flows: list[int], links: list[int]) -> None:
    """Raise all rates together; a flow stops at its cap, or when one of its links is full."""
    rising = flows
    while rising:
        uncapped = _stop_capped(network, rising)
        # What capped flows leave unused raises the others' shares, maybe to their own caps.
        rising = uncapped if len(uncapped) < len(rising) else _stop_fullest(network, rising, links)


@compiled
def _stop_capped(network: Network, rising: list[int]) -> list[int]:
    """Stop the flows whose cap is within their fair share. Returns the others."""
    others = []
    for flow in rising:
        if network.max_rate[flow] <= _fair_share(network, flow):
            _stop_at(network, flow, network.max_rate[flow])
        else:
            others.append(flow)
    return others


@compiled
def _stop_fullest(network: Network, rising: list[int], links: list[int]) -> list[int]:
    """Stop the flows on the links that fill up first. Returns the others."""
    level = np.inf
    for link in links:
        if network.sharers[link]:
            level = min(level, network.spare[link] / network.sharers[link])
    others = []
    for flow in rising:
        if _fair_share(network, flow) <= level * _SAME_RATE:
            _stop_at(network, flow, level)
        else:
            others.append(flow)
    return others


@compiled
def _fair_share(network: Network, flow: int) -> float:
    share = np.inf
    for hop in range(network.first_hop[flow], network.first_hop[flow + 1]):
        link = network.hop_link[hop]
        share = min(share, network.spare[link] / network.sharers[link])
    return share


@compiled
def _stop_at(network: Network, flow: int, rate: float) -> None:
    network.new_rate[flow] = rate
    for hop in range(network.first_hop[flow], network.first_hop[flow + 1]):
        network.spare[network.hop_link[hop]] -= rate
        network.sharers[network.hop_link[hop]] -= 1
