"""Collectives in stages: inside each domain, and between the domains rail by rail.

The buffer is cut into slices, and one member of each domain owns each. NVSwitch `k` of domain
`d` is the end `layout.size + d * K + k`, where a domain has `K` of them.
"""

import numpy as np

from hta_replay.arrays import Floats, Ints, spread
from hta_replay.flows.compose import backwards, flows, real
from hta_replay.flows.layout import Layout
from hta_replay.flows.pattern import Connection, Pattern


def owners(layout: Layout) -> Ints:
    """[slice, domain]"""
    return layout.first + np.arange(layout.widest)[:, None] % layout.members


def stages(operation: str, spreading: list[Pattern], between: Pattern) -> list[Pattern]:
    """`spreading` takes each slice from its owner to the rest of the domain."""
    before = [] if operation == "all_gather" else [backwards(stage) for stage in spreading[::-1]]
    after = [] if operation == "reduce_scatter" else spreading
    return [*before, between, *after]


def spread_directly(layout: Layout) -> list[Pattern]:
    owner, nth = spread(layout.members[layout.domain])
    return [real(flows(owner, layout.first[layout.domain[owner]] + nth, _owned(layout)[owner]))]


def spread_by_switch(layout: Layout) -> list[Pattern]:
    """NVLS: the switch multicasts, and in the other direction it sums."""
    member = np.flatnonzero(layout.members[layout.domain] > 1)[:, None]
    count = layout.switches.shape[1]
    nth = np.arange(count)
    switch = layout.size + layout.domain[member] * count + nth
    kind = Connection.NVLS if layout.domains == 1 else Connection.NVLS_TREE
    up = flows(member, switch, _owned(layout)[member] / count, nth, connection=kind)
    return [up, flows(switch, member, 1 / count, nth, connection=kind)]


def _owned(layout: Layout) -> Floats:
    return np.bincount(owners(layout).ravel()) / layout.widest
