"""`Fabric`: a network as arrays of one-way links."""

from dataclasses import dataclass

from hta_replay.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Fabric:
    """Nodes below `endpoints` send and receive, and never forward. The others are switches."""

    endpoints: int
    nodes: int
    link_from: Ints
    link_to: Ints
    bytes_per_ns: Floats  # the same number as GB/s
    latency_ns: Ints
