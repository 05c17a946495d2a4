"""What the engine takes and what it gives, as arrays. Times are whole nanoseconds."""

from typing import NamedTuple

from hta_replay.arrays import Floats, Ints

UNBOUND_NS = -(2**62)


class Edges(NamedTuple):
    """The task `after` starts no sooner than `delay_ns` (of any sign) from the end of `before`."""

    before: Ints
    after: Ints
    delay_ns: Ints


class Flows(NamedTuple):
    """Tasks that take what the fabric gives them instead of a fixed time."""

    task: Ints
    source: Ints
    destination: Ints
    size_bytes: Floats
    latency_ns: Ints  # from the task's start to its first byte
    max_bytes_per_ns: Floats


class Plan(NamedTuple):
    duration_ns: Ints  # ignored for a flow's task
    earliest_ns: Ints  # `UNBOUND_NS` where the edges alone decide
    edges: Edges
    flows: Flows


class Schedule(NamedTuple):
    start_ns: Ints
    end_ns: Ints
