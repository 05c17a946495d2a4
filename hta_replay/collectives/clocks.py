"""Offsets between the clocks of a run's hosts, from the ends of matched collectives."""

from collections.abc import Sequence
from typing import NamedTuple

from hta_replay.collectives.align import Alignment

# Ends differ by this much on one clock too.
_LEAST_OFFSET_NS = 20_000
_LEAST_SPREADS = 5


class Comparison(NamedTuple):
    process: int
    reference: int
    alignment: Alignment


def clock_offsets(hosts: dict[int, str], comparisons: Sequence[Comparison]) -> dict[int, int]:
    """How far each process's clock is ahead of the common one. `hosts` has "" where not known."""
    clock_of = {process: host or process for process, host in hosts.items()}
    neighbours: dict[str | int, list[tuple[str | int, int]]] = {c: [] for c in clock_of.values()}
    for process, reference, alignment in sorted(comparisons, key=lambda c: -c.alignment.pairs):
        noise = max(_LEAST_OFFSET_NS, _LEAST_SPREADS * alignment.spread_ns)
        ahead = alignment.offset_ns if abs(alignment.offset_ns) > noise else 0
        neighbours[clock_of[reference]].append((clock_of[process], ahead))
        neighbours[clock_of[process]].append((clock_of[reference], -ahead))
    offsets: dict[str | int, int] = {}
    for first in neighbours:
        reached = [] if first in offsets else [first]
        offsets.setdefault(first, 0)
        for clock in reached:
            for other, ahead in neighbours[clock]:
                if other not in offsets:
                    offsets[other] = offsets[clock] + ahead
                    reached.append(other)
    return {process: offsets[clock] for process, clock in clock_of.items()}
