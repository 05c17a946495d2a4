"""Expand collectives into flows: a ring, or pairwise for all-to-all and send.

A ring's steps are pipelined, so each of its edges is one long flow. Only the ranks that were
loaded send, as only their timing is known.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats, Ints
from hta_replay.collectives.match import Collectives
from hta_replay.collectives.names import bus_factor
from hta_replay.flows.layout import Layout, lay_out
from hta_replay.flows.rings import CHAINS, ring_edges

_RINGS = ("all_reduce", "all_gather", "reduce_scatter")
MAX_RING_RANKS = 1 << 20
MAX_PAIRWISE_RANKS = 1 << 10

_COLUMNS = {"collective": "int64", "source": "int64", "destination": "int64", "bytes": "float64"}


def expand(run: Collectives, calls: pd.DataFrame, gpus_per_host: int) -> pd.DataFrame:
    """The flows of some of `run.calls`: `collective`, `source`, `destination` and `bytes`.

    A call without a size, without a known group or of another operation has none.
    """
    sized = calls[calls["size_bytes"] > 0]
    pieces = [pd.DataFrame(columns=list(_COLUMNS)), *_expand_alike(run, sized, gpus_per_host)]
    flows = pd.concat([piece.astype(_COLUMNS) for piece in pieces], ignore_index=True)
    return flows.sort_values("collective", kind="stable", ignore_index=True)


def _expand_alike(run: Collectives, calls: pd.DataFrame, per_host: int) -> Iterator[pd.DataFrame]:
    """Calls of one rank, group, operation and peer share a pattern."""
    alike: dict[Any, Any] = calls.groupby(["group", "operation", "rank", "peer"]).indices

    @cache
    def layout_of(group: int) -> Layout:
        return lay_out(np.unique(run.groups[group].ranks), per_host, per_host)

    for (group, operation, rank, peer), rows in alike.items():
        ranks = run.groups[group].ranks
        if operation == "send" and peer >= 0:
            destination, share = np.array([peer]), np.ones(1)
        elif rank in ranks and 1 < len(ranks) <= MAX_RING_RANKS:
            destination, share = _sends(operation, rank, layout_of(group))
        else:
            continue
        sent = (share > 0) & (destination != rank)
        destination, share = destination[sent], share[sent]
        yield pd.DataFrame(
            {
                "collective": np.repeat(calls["collective"].to_numpy()[rows], len(share)),
                "source": rank,
                "destination": np.tile(destination, len(rows)),
                "bytes": np.outer(calls["size_bytes"].to_numpy()[rows], share).ravel(),
            }
        )


def _sends(operation: str, rank: int, layout: Layout) -> tuple[Ints, Floats]:
    """The ranks that one rank sends to, and each one's share of the buffer."""
    ranks = layout.ranks
    if operation == "all_to_all" and len(ranks) <= MAX_PAIRWISE_RANKS:
        return ranks, np.full(len(ranks), 1 / len(ranks))
    if operation in _RINGS or (operation in CHAINS and rank != ranks[-1]):
        edges = ring_edges(layout, np.searchsorted(ranks, [rank]))
        return ranks[edges.destination], edges.share * bus_factor(operation, len(ranks))
    return ranks[:0], np.zeros(0)
