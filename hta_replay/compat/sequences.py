"""The series of kernels that one operator launches, by how often each occurs."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.analysis.kernel_sequences import number_series
from hta_replay.analysis.nesting import outermost, parents, stacks
from hta_replay.analysis.tables import Groups
from hta_replay.arrays import Ints
from hta_replay.compat.launches import around, spelled
from hta_replay.compat.rank import Rank
from hta_replay.errors import TraceWarning
from hta_replay.trace.kinds import LAST_ON_DEVICE
from hta_replay.trace.links import pick


class Sequences(NamedTuple):
    table: pd.DataFrame
    events: pd.Series  # by position in the file: the row of `table` that an event is part of


def find_sequences(rank: Rank, operator: str, min_length: int) -> Sequences:
    """Of the calls that have `operator` in their name, HTA takes those least deep in the stack."""
    events, work = rank.events, np.sort(rank.launched)
    host = rank.in_file_order(np.flatnonzero(events.kind > LAST_ON_DEVICE))
    roots = host[events.name_is(host, lambda name: operator in name)]
    roots = roots[outermost(events.thread(roots), events.start[roots], events.end(roots))]
    root_of = np.full(len(events.start), -1)
    root_of[host] = around(rank, roots, host)
    root_of[roots] = roots
    root_of[work] = root_of[rank.launch[work]]
    lengths = np.bincount(root_of[work][root_of[work] >= 0], minlength=len(root_of))
    roots = _least_deep(rank, host, roots[lengths[roots] >= max(min_length, 1)])
    work = work[np.isin(root_of[work], roots)]
    work = work[np.argsort(root_of[work], kind="stable")]
    calls, series = number_series(root_of[work], events.name[work])
    roots = calls.keys["owner"]
    groups = Groups(name=events.name[roots], series=series)
    names = pd.Series(rank.symbols.texts(groups.keys["name"]), dtype="str")
    columns = {
        "pattern": names + "|" + spelled(rank, work, calls, groups.first, "|"),
        "count": groups.count,
        "GPU kernel duration (us)": rank.us(groups.sum(calls.sum(events.duration[work]))),
        "CPU op duration (us)": rank.us(groups.sum(events.duration[roots])),
    }
    table = pd.DataFrame(columns).sort_values(["count", "pattern"], ascending=[False, True])
    place = np.full(len(events.start), -1)
    place[roots] = np.argsort(table.index)[groups.of_item]
    parts = pd.Series(pick(place, root_of), index=rank.position)
    return Sequences(table.reset_index(drop=True), parts[parts >= 0])


def _least_deep(rank: Rank, host: Ints, calls: Ints) -> Ints:
    events = rank.events
    parent = np.full(len(events.start), -1)
    parent[host] = pick(host, parents(events.thread(host), events.start[host], events.end(host)))
    depth = sum((level >= 0 for level in stacks(parent, calls)), np.zeros_like(calls))
    deeper = depth > depth.min(initial=len(host))
    if deeper.any():
        warnings.warn(
            f"{deeper.sum():,} of {len(calls):,} calls lie deeper in the stack than the rest and "
            "are left out, as in HTA. hta_replay.kernel_sequences counts them all.",
            TraceWarning,
            stacklevel=4,
        )
    return np.asarray(calls[~deeper])
