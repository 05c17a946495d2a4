"""A run's collectives that can become flows, in batches that differ only in size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats, Ints
from hta_replay.collectives.experts import GATHERED
from hta_replay.collectives.match import Collectives
from hta_replay.fabric.model import MOST_GPUS
from hta_replay.flows.algorithms import ALGORITHMS
from hta_replay.flows.experts import Exchange
from hta_replay.trace.kinds import Kind

_ENDS = ("source", "destination")
_POINT_TO_POINT = ("send", "recv")
_IN_GROUPS = [name for name in ALGORITHMS if name not in (*_POINT_TO_POINT, "send_recv", "barrier")]


class Batch(NamedTuple):
    operation: str
    group: int
    ranks: Ints  # ascending; of a send, its source and then its destination
    collectives: Ints
    size_bytes: Floats
    # The run's `splits` has their exact bytes. `size_bytes` is then that of an even all-to-all
    # with as busy a rank, or that of the largest send in a batch of sends and receives.
    has_splits: bool = False
    exchange: Exchange | None = None  # of tokens with experts, by kernels that are not NCCL's
    grows: bool = False  # its buffer holds a batch for each rank of the group


def on_gloo(run: Collectives) -> bool:
    """One fabric serves a run; beside NCCL, Gloo carries little but barriers."""
    return len(run.table) > 0 and bool((run.table["kind"] == Kind.HOST_COMMUNICATION).all())


def batches_of(run: Collectives) -> list[Batch]:
    """Left out are those without a size or known ranks, and those fused with compute."""
    carried = Kind.HOST_COMMUNICATION if on_gloo(run) else Kind.COMMUNICATION
    sized = run.table[(run.table["kind"] == carried) & (run.table["size_bytes"] > 0)]
    sized = sized.assign(has_splits=sized.index.isin(run.splits["collective"]))
    found = (*_in_groups(run, sized), *_between_pairs(run, sized))
    return [batch for batch in found if 0 <= batch.ranks.min() < batch.ranks.max() < MOST_GPUS]


def _in_groups(run: Collectives, sized: pd.DataFrame) -> Iterator[Batch]:
    in_groups = sized[sized["operation"].isin(_IN_GROUPS)]
    exchanges = run.sizing.exchanges[["role", "backend"]].reindex(in_groups.index, fill_value="")
    keys = "operation", "group", "has_splits", exchanges["role"], exchanges["backend"]
    alike: Any = in_groups.groupby(list(keys))
    for (operation, group, has_splits, role, backend), rows in alike:
        if 1 < len(run.groups[group].ranks) <= MOST_GPUS:
            ranks = np.unique(run.groups[group].ranks)
            numbers, sizes = _numbers_and_sizes(rows)
            if has_splits:
                sizes = _busiest_rank_bytes(run.splits, numbers) * len(ranks) / (len(ranks) - 1)
            gathered = backend == GATHERED
            exchange = Exchange(role, backend, run.sizing.top_k) if role and not gathered else None
            yield Batch(operation, group, ranks, numbers, sizes, has_splits, exchange, gathered)


def _busiest_rank_bytes(splits: pd.DataFrame, collectives: Ints) -> Floats:
    ends = (splits.groupby(["collective", end])["bytes"].sum() for end in _ENDS)
    most = pd.concat([each.groupby("collective").max() for each in ends], axis=1).max(axis=1)
    return most.reindex(collectives).to_numpy(dtype=np.float64)


def _between_pairs(run: Collectives, sized: pd.DataFrame) -> Iterator[Batch]:
    calls = run.calls[run.calls["operation"].isin(_POINT_TO_POINT) & (run.calls["peer"] >= 0)]
    if calls.empty and run.splits.empty:
        return
    sends = calls["operation"] == "send"
    single = calls[["collective"]].assign(
        source=calls["rank"].where(sends, calls["peer"]),
        destination=calls["peer"].where(sends, calls["rank"]),
    )
    legs = pd.concat([run.splits.sort_values("bytes", ascending=False), single])
    legs = legs.drop_duplicates("collective").set_index("collective")
    pairs = sized[~sized["operation"].isin(_IN_GROUPS)].join(legs, how="inner")
    pairs["size_bytes"] = pairs["bytes"].fillna(pairs["size_bytes"])
    alike: Any = pairs.groupby(["group", "has_splits", *_ENDS])
    for (group, has_splits, *ends), rows in alike:
        yield Batch("send", group, np.array(ends), *_numbers_and_sizes(rows), has_splits)


def _numbers_and_sizes(rows: pd.DataFrame) -> tuple[Ints, Floats]:
    return rows.index.to_numpy(dtype=np.int64), rows["size_bytes"].to_numpy(dtype=np.float64)
