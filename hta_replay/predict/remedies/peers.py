"""Which ranks do the same work, so that one can be held against the others."""

from collections.abc import Sequence

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.collectives.match import Collectives
from hta_replay.predict.remedies.outline import Outline
from hta_replay.trace.kinds import Kind

_LEAST_SHARED = 0.8  # of two ranks' calls, counted by name
_MOST_KINDS_OF_WORK = 64


def find_peers(run: Collectives, outlines: Sequence[Outline]) -> list[list[Outline]]:
    """Sets of two or more ranks, of one pipeline stage, that run mostly the same kernels."""
    stages = _stages(run)
    sets: dict[tuple[int, ...], list[tuple[Ints, list[Outline]]]] = {}
    for outline in outlines:
        counts = _counts_by_name(outline)
        of_stage = sets.setdefault(stages.get(outline.rank, ()), [])
        alike = next((members for like, members in of_stage if _alike(counts, like)), None)
        if alike is not None:
            alike.append(outline)
        elif len(of_stage) < _MOST_KINDS_OF_WORK:
            of_stage.append((counts, [outline]))
    return [members for own in sets.values() for _, members in own if len(members) > 1]


def _stages(run: Collectives) -> dict[int, tuple[int, ...]]:
    """By rank that sends or receives: how many such ranks lie before it, and which comes first.

    Stages may run kernels of the same names on more data, so names alone can't part them.
    """
    calls = run.calls[run.calls["operation"].isin(["send", "recv", "send_recv"])]
    lower = calls[(calls["peer"] >= 0) & (calls["peer"] < calls["rank"])]
    previous = lower.groupby("rank")["peer"].max().to_dict()
    receives_first = (calls.groupby("rank")["operation"].first() == "recv").to_dict()
    depth: dict[object, int] = {}
    for rank in receives_first:
        depth[rank] = 1 + depth.get(previous[rank], 0) if rank in previous else 0
    return {int(str(rank)): (depth[rank], first) for rank, first in receives_first.items()}


def _counts_by_name(outline: Outline) -> Ints:
    """Calls a step, so that ranks agree whose recordings differ in length."""
    events, items = outline.events, outline.tasks.item_row
    if not outline.has_device:
        rows = events.of_kind(Kind.OPERATOR)
    else:
        rows = items[outline.launch >= 0] if len(outline.calls) else items
        rows = rows[events.kind[rows] != Kind.MEMORY]
    counts = np.bincount(events.name[rows], minlength=len(events.names))
    return np.asarray(counts * 1000 // max(len(outline.marks), 1))


def _alike(one: Ints, other: Ints) -> bool:
    return bool(np.minimum(one, other).sum() >= _LEAST_SHARED * np.maximum(one, other).sum() > 0)
