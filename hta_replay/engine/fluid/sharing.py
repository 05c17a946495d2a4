"""Max-min fair rates, kept up link by link.

Each link has a level, and a flow runs at the lowest level on its path or at its own cap. The rates
are max-min fair exactly when no link is overloaded and every link with a finite level is full. A
link that breaks this is unsettled and gets a new level, which may unsettle others. So a change
spreads only as far as it alters rates, and it ends: the lowest levels come to rest first.

With `slack`, a link counts as full while it is within that share of its capacity. The rates are
then the exact ones of a fabric whose shared links are up to that much slower.
"""

import numpy as np

from hta_replay.arrays import Floats, Record
from hta_replay.compiled import inlined
from hta_replay.engine.fluid.agenda import NEVER_NS
from hta_replay.engine.fluid.network import Network, drop_departed, join, members_of, path_of

_ROUNDING = 1e-10
_HEADROOM = 1 / 3  # of the slack: left free, so that a small rise does not overload the link


@inlined
def enter(network: Network, number: int) -> None:
    flow = network.flows[number]
    for index in path_of(network, flow):
        join(network, index, number)
        flow.max_rate = min(flow.max_rate, network.links[index].capacity)
    flow.since_ns, flow.due_ns = network.state.now_ns, NEVER_NS
    _set_rate(network, number, _allowed_rate(network, flow))
    network.state.passages += 1


@inlined
def leave(network: Network, number: int) -> None:
    flow = network.flows[number]
    _set_rate(network, number, 0.0)
    network.state.passages += 1
    for index in path_of(network, flow):
        link = network.links[index]
        link.bin_bytes += flow.bytes_left  # what rounding its end to a nanosecond left over
        link.sending -= 1
        if link.sending == 0:
            link.load, link.listed = 0.0, 0
    flow.bytes_left = 0.0


@inlined
def settle_next(network: Network) -> int:
    """Give the link that has been unsettled longest a new level. Returns it."""
    state = network.state
    index = network.unsettled[state.settled & (len(network.unsettled) - 1)]
    state.settled += 1
    link = network.links[index]
    if _is_unsettled(link, state.slack):
        _reshare(network, link)
    link.unsettled = False
    return int(index)


@inlined
def _reshare(network: Network, link: Record) -> None:
    drop_departed(network, link)
    members, demands = members_of(network, link), network.demands[: link.listed]
    old_level, link.level, wanted = link.level, np.inf, 0.0
    for place, number in enumerate(members):
        flow = network.flows[number]
        held_elsewhere = flow.rate < old_level
        demands[place] = flow.rate if held_elsewhere else _allowed_rate(network, flow)
        wanted += demands[place]
    if wanted > link.capacity * (1 + _ROUNDING / 2):
        link.level = _water_level(demands, link.capacity * (1 - _HEADROOM * network.state.slack))
    load = 0.0
    for place, number in enumerate(members):
        rate = min(demands[place], link.level)
        if rate != network.flows[number].rate:
            _set_rate(network, number, rate)
        load += rate
    link.load = load  # sheds the rounding errors of many small changes
    network.state.work += len(members)


@inlined
def _water_level(demands: Floats, capacity: float) -> float:
    """The level that uses up `capacity` if each gets its demand or the level, whichever is less."""
    level, held = capacity / len(demands), len(demands)
    while True:
        spare, still_held = capacity, 0
        for demand in demands:
            spare -= demand if demand < level else 0.0
            still_held += demand >= level
        if not 0 < still_held < held:
            return level
        level, held = spare / still_held, still_held


@inlined
def _allowed_rate(network: Network, flow: Record) -> float:
    rate = flow.max_rate
    for index in path_of(network, flow):
        rate = min(rate, network.links[index].level)
    return float(rate)


@inlined
def _set_rate(network: Network, number: int, rate: float) -> None:
    state, flow = network.state, network.flows[number]
    change = rate - flow.rate
    state.work += flow.hops
    flow.bytes_left -= flow.rate * (state.now_ns - flow.since_ns)
    flow.rate, flow.since_ns = rate, state.now_ns
    ends_before_call = flow.bytes_left < rate * (float(flow.due_ns) - state.now_ns)
    if ends_before_call and not flow.retimed:
        flow.retimed, network.retimed[state.retimed] = True, number
        state.retimed += 1
    for index in path_of(network, flow):
        link = network.links[index]
        link.load += change
        link.bin_bytes += change * state.bin_left_ns
        if _is_unsettled(link, state.slack) & (not link.unsettled):
            link.unsettled = True
            network.unsettled[state.queued & (len(network.unsettled) - 1)] = index
            state.queued += 1


@inlined
def _is_unsettled(link: Record, slack: float) -> bool:
    overloaded = link.load > link.capacity * (1 + _ROUNDING)
    has_room = link.load < link.capacity * (1 - slack - _ROUNDING)
    return bool(overloaded | (has_room & (link.level < np.inf)))
