"""Launch calls beside the work they start, and beside the operators that make them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hta_replay.analysis.kernel_sequences import number_series
from hta_replay.analysis.nesting import innermost, parents
from hta_replay.analysis.tables import Groups
from hta_replay.arrays import Ints, spread
from hta_replay.compat.rank import Rank
from hta_replay.errors import InputError
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import pick


def launch_stats(rank: Rank, with_copies: bool) -> pd.DataFrame:
    """A row for each kernel or copy; those of one graph launch share its call."""
    events, work = rank.events, rank.launched
    if not with_copies:
        work = work[events.kind[work] != Kind.MEMORY]
    call = rank.launch[work]
    columns = {
        "correlation": events.correlation[work],
        "cpu_duration": rank.us(events.duration[call]),
        "gpu_duration": rank.us(events.duration[work]),
        "launch_delay": rank.us(np.maximum(events.start[work] - events.end(call), 0)),
    }
    return pd.DataFrame(columns)


def operator_delays(rank: Rank, sort_by: Sequence[str]) -> pd.DataFrame:
    """By innermost `aten::` operator and the kernels it launched. Delays are of the first."""
    events = rank.events
    work = rank.launched[events.kind[rank.launched] != Kind.MEMORY]
    operators = events.named(lambda name: name.startswith("aten::"), Kind.OPERATOR)
    owner = around(rank, operators, rank.launch[work])
    order = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
    work = work[order]
    calls, series = number_series(owner[order], events.name[work])
    operator, first = calls.keys["owner"], work[calls.first]
    groups = Groups(name=events.name[operator], series=series)

    def mean_us(ns: Ints) -> object:
        return (groups.sum(ns) / groups.count / 1000).round(3)

    launch_ns = events.start[rank.launch[first]]
    columns = {
        "aten_op_name": pd.array(rank.symbols.texts(groups.keys["name"]), dtype="str"),
        "kernel_sequence": spelled(rank, work, calls, groups.first, " -> "),
        "occurrence_count": groups.count,
        "avg_aten_op_launch_delay": mean_us(launch_ns - events.start[operator]),
        "avg_runtime_delay": mean_us(events.start[first] - launch_ns),
    }
    if unknown := [name for name in sort_by if name not in columns]:
        raise InputError(f"sort_by: no column {unknown[0]!r}. Choose from {', '.join(columns)}.")
    table = pd.DataFrame(columns).sort_values(list(columns)[:2], ignore_index=True)
    return table.sort_values(list(sort_by), ascending=False, kind="stable")


def around(rank: Rank, candidates: Ints, rows: Ints) -> Ints:
    """For each of the host's `rows`, the innermost candidate that holds it whole, or -1."""
    events = rank.events
    spans = events.thread(candidates), events.start[candidates], events.end(candidates)
    parent, found = parents(*spans), innermost(*spans, events.thread(rows), events.start[rows])
    while (outlasts := (found >= 0) & (events.end(rows) > pick(spans[2], found))).any():
        found[outlasts] = parent[found[outlasts]]
    return pick(candidates, found)


def spelled(rank: Rank, rows: Ints, calls: Groups, which: Ints, separator: str) -> pd.Series:
    """The names of `rows`, which `calls` groups in order, joined for some of the groups."""
    count = calls.count[which]
    call, place = spread(count)
    names = pa.array(rank.names(rows[calls.first[which][call] + place]), pa.large_string())
    lists = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(count)), names)
    return pd.Series(pc.binary_join(lists, pa.scalar(separator, pa.large_string())), dtype="str")
