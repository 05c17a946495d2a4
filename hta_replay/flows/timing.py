"""Collectives as flows for the engine, carrying NCCL's latency and efficiency.

A flow's bytes are inflated by what NCCL leaves of a link unused, and its rate is capped so that
all flows of a call end together at NCCL's time. Wherever the fabric gives less, the call is late.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.engine.plan import Flows
from hta_replay.fabric.model import Fabric, NodeKind
from hta_replay.fabric.routing import find_routes
from hta_replay.flows.algorithms import pattern
from hta_replay.flows.compose import pick
from hta_replay.flows.costs import Cost, Method, cost_of
from hta_replay.flows.layout import layout_on
from hta_replay.flows.loads import load_of
from hta_replay.flows.pattern import Pattern
from hta_replay.flows.tuning import choose

_CHANNELS_A_NIC = 2
_CONNECTIONS_OVER_PORTS = 16  # enough that the hash all but surely finds both ports
_MOST_SPLIT_FLOWS = 1 << 18  # more flows than this spread well as they are


class Paced(NamedTuple):
    """The calls that run under one algorithm and protocol."""

    calls: Ints  # places in the sizes that were asked for
    method: Method
    cost: Cost
    # By flow of one call
    source: Ints
    destination: Ints
    wire_share: Floats  # of the full buffer
    path_ns: Ints  # the part of the cost's latency that the fabric adds by itself

    def flows(self, size_bytes: Floats) -> Flows:
        """Call after call, `len(source)` flows each, as the tasks from 0 up."""
        calls = len(size_bytes)
        latency_ns = np.maximum(self.cost.latency_ns(size_bytes)[:, None] - self.path_ns, 0)
        return Flows(
            task=np.arange(latency_ns.size),
            source=np.tile(self.source, calls),
            destination=np.tile(self.destination, calls),
            size_bytes=np.outer(size_bytes, self.wire_share).ravel(),
            latency_ns=np.rint(latency_ns).astype(np.int64).ravel(),
            max_bytes_per_ns=np.tile(self.wire_share / self.cost.ns_per_byte, calls),
        )


def pace(
    operation: str,
    ranks: Ints,
    size_bytes: Floats,
    fabric: Fabric,
    *,
    algorithm: str | None = None,
    root: int | None = None,
    splits: Floats | None = None,
) -> Iterator[Paced]:
    """Calls of these sizes, grouped by NCCL's choice. To calibrate, replace fields of `cost`."""
    layout = layout_on(fabric, ranks)
    chosen = choose(operation, ranks, size_bytes, fabric, algorithm=algorithm)
    for name in np.unique(chosen.algorithm).tolist():
        made = pattern(operation, name, ranks, fabric, stepwise=False, root=root, splits=splits)
        load = load_of(made, layout, fabric)
        made, crosses = _as_connections(made, load.crosses, fabric)
        for protocol in np.unique(chosen.protocol[chosen.algorithm == name]).tolist():
            method = Method(operation, name, protocol)
            cost = cost_of(method, layout, load, fabric.hardware)
            yield Paced(
                np.flatnonzero((chosen.algorithm == name) & (chosen.protocol == protocol)),
                method,
                cost,
                made.source,
                made.destination,
                made.share * np.where(crosses, cost.network_bytes, cost.local_bytes),
                crosses * load.wire_latency_ns,
            )


def _as_connections(made: Pattern, crosses: Flags, fabric: Fabric) -> tuple[Pattern, Flags]:
    """Each flow over the network as several, which ECMP routes apart."""
    outward = fabric.link_from[fabric.node_kind[fabric.link_to] == NodeKind.SWITCH]
    ports = np.bincount(outward, minlength=len(fabric.node_kind))[made.source[crosses]]
    has_ports = ports.max(initial=0) > 1
    wanted = _CONNECTIONS_OVER_PORTS if has_ports else _CHANNELS_A_NIC
    copies = np.where(crosses, np.clip(_MOST_SPLIT_FLOWS // max(len(ports), 1), 1, wanted), 1)
    whole = np.repeat(np.arange(len(copies)), copies)
    parts = pick(made, whole)
    weight = _even_over_ports(parts, whole, fabric) if has_ports else np.ones(len(whole))
    share = parts.share * weight / np.bincount(whole, weight)[whole]
    return parts._replace(share=share), crosses[whole]


def _even_over_ports(parts: Pattern, whole: Ints, fabric: Fabric) -> Floats:
    """The fabric picks a NIC's port by hash, whereas NCCL gives each port the same bytes."""
    routes = find_routes(fabric, parts.source, parts.destination)
    port = whole * len(fabric.link_from) + routes.hop_link[routes.first_hop[:-1]]
    _, same, sharers = np.unique(port, return_inverse=True, return_counts=True)
    return 1 / sharers[same]
