"""The series of kernels that one operator launches, by how often each occurs."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.analysis.kernel_sequences import number_series
from hta_replay.analysis.nesting import parents, stacks
from hta_replay.analysis.tables import Groups
from hta_replay.compat.launches import around, spelled
from hta_replay.compat.rank import Rank
from hta_replay.trace.kinds import LAST_ON_DEVICE
from hta_replay.trace.links import pick


class Sequences(NamedTuple):
    table: pd.DataFrame
    events: pd.Series  # by position in the file: the row of `table` that an event is part of


def find_sequences(rank: Rank, operator: str, min_length: int) -> Sequences:
    """Of the calls with `operator` in their name, those that are least deep in the stack."""
    events, work = rank.events, np.sort(rank.launched)
    host = np.flatnonzero(events.kind > LAST_ON_DEVICE)
    host = rank.in_file_order(host)
    named = np.flatnonzero(events.name_is(host, lambda name: operator in name))
    parent = parents(events.thread(host), events.start[host], events.end(host))
    depth = sum((level >= 0 for level in stacks(parent, named)), np.zeros_like(named))
    roots = host[named[depth == depth.min(initial=len(host))]]
    root_of = np.full(len(events.start), -1)
    root_of[host] = around(rank, roots, host)
    root_of[roots] = roots
    root_of[work] = root_of[rank.launch[work]]

    work = work[root_of[work] >= 0]
    work = work[np.bincount(root_of[work])[root_of[work]] >= min_length]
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
