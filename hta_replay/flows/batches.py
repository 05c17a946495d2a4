"""A run's collectives that can become flows, in batches that differ only in size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats, Ints
from hta_replay.collectives.match import Collectives
from hta_replay.fabric.model import MOST_GPUS
from hta_replay.flows.algorithms import ALGORITHMS
from hta_replay.trace.kinds import Kind

_POINT_TO_POINT = ("send", "recv")
# A batch of sends and receives says nothing of its peers, and a barrier moves no data.
_IN_GROUPS = [name for name in ALGORITHMS if name not in (*_POINT_TO_POINT, "send_recv", "barrier")]


class Batch(NamedTuple):
    operation: str
    group: int
    ranks: Ints  # ascending; of a send, its source and then its destination
    collectives: Ints
    size_bytes: Floats
    splits: Floats | None = None  # of an uneven all-to-all: what each rank sends to each


def on_gloo(run: Collectives) -> bool:
    """One fabric serves a run; beside NCCL, Gloo carries little but barriers."""
    return len(run.table) > 0 and bool((run.table["kind"] == Kind.HOST_COMMUNICATION).all())


def batches_of(run: Collectives) -> list[Batch]:
    """Left out are those without a size or known ranks, and those fused with compute."""
    carried = Kind.HOST_COMMUNICATION if on_gloo(run) else Kind.COMMUNICATION
    sized = run.table[(run.table["kind"] == carried) & (run.table["size_bytes"] > 0)]
    found = (*_in_groups(run, sized), *_between_pairs(run, sized))
    return [batch for batch in found if 0 <= batch.ranks.min() < batch.ranks.max() < MOST_GPUS]


def _in_groups(run: Collectives, sized: pd.DataFrame) -> Iterator[Batch]:
    alike: Any = sized[sized["operation"].isin(_IN_GROUPS)].groupby(["operation", "group"])
    for (operation, group), rows in alike:
        if 1 < len(run.groups[group].ranks) <= MOST_GPUS:
            ranks = np.unique(run.groups[group].ranks)
            yield Batch(operation, group, ranks, *_numbers_and_sizes(rows))


def _between_pairs(run: Collectives, sized: pd.DataFrame) -> Iterator[Batch]:
    calls = run.calls[run.calls["operation"].isin(_POINT_TO_POINT) & (run.calls["peer"] >= 0)]
    calls = calls.drop_duplicates("collective").set_index("collective")
    sends = calls["operation"] == "send"
    source, destination = (
        calls["rank"].where(mine, calls["peer"]).rename(name)
        for name, mine in (("source", sends), ("destination", ~sends))
    )
    pairs = pd.concat([sized, source, destination], axis=1, join="inner")
    alike: Any = pairs.groupby(["group", "source", "destination"])
    for (group, *ends), rows in alike:
        yield Batch("send", group, np.array(ends), *_numbers_and_sizes(rows))


def _numbers_and_sizes(rows: pd.DataFrame) -> tuple[Ints, Floats]:
    return rows.index.to_numpy(dtype=np.int64), rows["size_bytes"].to_numpy(dtype=np.float64)
