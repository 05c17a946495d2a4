"""Decide which ranks belong to one run, so that two files with one rank never meet."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple


class Claim(NamedTuple):
    """What a file says of one rank in it."""

    rank: int | None
    world_size: int | None
    folder: Path
    start_ns: int
    stated_run: Hashable = None  # a timeline says which of its ranks belong together


def assign_runs(claims: Sequence[Claim]) -> list[tuple[int, int]]:
    """The run and the rank of each claim. Runs are numbered in order of their start.

    A claim without a rank is a run of its own, and gets the lowest rank number still free.
    """
    by_rank: dict[int, list[int]] = defaultdict(list)
    stated: dict[Hashable, list[int]] = defaultdict(list)
    runs: list[list[int]] = []
    for index, claim in enumerate(claims):
        if claim.stated_run:
            stated[claim.stated_run].append(index)
        elif claim.rank is not None:
            by_rank[claim.rank].append(index)
    for rank in sorted(by_rank):
        _place(by_rank[rank], runs, claims)
    runs += [[index] for index, claim in enumerate(claims) if claim.rank is None]
    runs += stated.values()
    runs.sort(key=lambda members: min(claims[index].start_ns for index in members))

    run_of = {index: number for number, members in enumerate(runs) for index in members}
    taken = {claim.rank for claim in claims}
    free = (rank for rank in count() if rank not in taken)
    return [
        (run_of[index], next(free) if claim.rank is None else claim.rank)
        for index, claim in enumerate(claims)
    ]


def _place(rivals: list[int], runs: list[list[int]], claims: Sequence[Claim]) -> None:
    """Give each claim to one rank the nearest run that is left: by folder, then by time."""
    pairs = sorted(
        (claim.folder != first.folder, abs(claim.start_ns - first.start_ns), rival, number)
        for rival, claim in ((rival, claims[rival]) for rival in rivals)
        for number, first in enumerate(claims[members[0]] for members in runs)
        if claim.world_size == first.world_size
    )
    unplaced, taken = set(rivals), set()
    for *_, rival, number in pairs:
        if rival in unplaced and number not in taken:
            runs[number].append(rival)
            unplaced.remove(rival)
            taken.add(number)
    runs += [[rival] for rival in sorted(unplaced)]
