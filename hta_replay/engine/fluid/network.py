"""The flows that are sending, and the links that they are on. Rates are in bytes per ns."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Floats, Ints, Record, Records, records
from hta_replay.compiled import inlined, view
from hta_replay.engine.fluid.agenda import NEVER_NS
from hta_replay.engine.plan import UNBOUND_NS

_LEAST_ROOM = 4
_LATEST_NS = 2.0**62
_MOST_RATE = 1e15  # keeps sums of rates finite


class Network(NamedTuple):
    state: Record
    flows: Records
    links: Records
    hop_link: Ints  # the links of all paths in a row
    members: Ints  # the flows on each link, in a stretch that moves when it needs more room
    used: Ints  # the links that have had a flow so far
    # Work to do before the clock may move
    unsettled: Ints  # the links whose level is out of date, in a ring of 2^n places
    retimed: Ints  # the flows that will now end before their call in the agenda
    # Scratch, for the flows on one link
    demands: Floats


def empty_network(
    first_hop: Ints, size_bytes: Floats, max_rate: Floats, capacity: Floats
) -> Network:
    state = records(
        1,
        now_ns=np.int64,
        bin_left_ns=np.float64,  # from now to the end of the bin in which link use is counted
        slack=np.float64,  # see sharing.py
        work=np.int64,  # steps of the loop, and visits to flows and links
        passages=np.int64,  # flows that have entered, plus those that have left
        members_used=np.int64,
        links_used=np.int64,
        queued=np.int64,  # links put into `unsettled` so far
        settled=np.int64,  # and taken out
        retimed=np.int64,
        firsts_called=np.int64,
    )
    flows = records(
        len(size_bytes),
        rate=np.float64,  # above 0 while it is sending
        max_rate=np.float64,
        bytes_left=np.float64,  # as of `since_ns`
        since_ns=np.int64,
        due_ns=np.int64,  # of its call in the agenda
        first_hop=np.uint32,
        hops=np.uint32,
        routed=np.bool_,
        retimed=np.bool_,
    )
    links = records(
        len(capacity),
        capacity=np.float64,
        load=np.float64,
        level=np.float64,  # the most that it gives one flow; infinite while it holds none back
        bin_bytes=np.float64,  # by the end of the bin, if the load stays as it is
        first_member=np.int64,
        listed=np.int32,  # includes flows that have left since the last `drop_departed`
        room=np.int32,
        sending=np.int32,
        unsettled=np.bool_,
    )
    state["now_ns"] = UNBOUND_NS
    flows["bytes_left"], flows["max_rate"] = size_bytes, max_rate
    flows["first_hop"], flows["hops"] = first_hop[:-1], np.diff(first_hop)
    links["capacity"], links["level"] = np.minimum(capacity, _MOST_RATE), np.inf
    return Network(
        state[0],
        flows,
        links,
        hop_link=np.zeros(first_hop[-1], dtype=np.uint32),
        # A stretch doubles only when half full, so a link takes under 8 places a flow in all.
        members=np.empty(8 * first_hop[-1], dtype=np.uint32),
        used=np.empty(len(links), dtype=np.int64),
        unsettled=np.empty(1 << len(links).bit_length(), dtype=np.int64),
        retimed=np.empty(len(flows), dtype=np.int64),
        demands=np.empty(len(flows)),
    )


@view
def path_of(network: Network, flow: Record) -> Ints:
    return network.hop_link[flow.first_hop : flow.first_hop + flow.hops]


@view
def members_of(network: Network, link: Record) -> Ints:
    return network.members[link.first_member : link.first_member + link.listed]


@inlined
def last_byte_ns(flow: Record) -> int:
    """When the flow is done if it keeps its rate."""
    left_ns = flow.bytes_left / flow.rate + 0.5
    return int(flow.since_ns + int(left_ns)) if flow.since_ns + left_ns < _LATEST_NS else NEVER_NS


@inlined
def join(network: Network, index: int, number: int) -> None:
    link = network.links[index]
    if link.room == 0:
        network.used[network.state.links_used] = index
        network.state.links_used += 1
    if link.listed == link.room:
        drop_departed(network, link)
        if 2 * link.listed >= link.room:
            _double_room(network, link)
    network.members[link.first_member + link.listed] = number
    link.listed += 1
    link.sending += 1


@inlined
def drop_departed(network: Network, link: Record) -> None:
    if link.listed > link.sending:
        members, kept = members_of(network, link), 0
        for number in members:
            members[kept] = number
            kept += network.flows[number].rate > 0
        link.listed = kept


@inlined
def _double_room(network: Network, link: Record) -> None:
    for place in range(link.listed):
        moved = network.members[link.first_member + place]
        network.members[network.state.members_used + place] = moved
    link.first_member, link.room = network.state.members_used, max(2 * link.room, _LEAST_ROOM)
    network.state.members_used += link.room
