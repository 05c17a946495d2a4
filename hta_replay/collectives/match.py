"""Find the calls that are one collective, and split their time into waiting and transfer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.collectives.align import Series, agree, align
from hta_replay.collectives.calls import find_calls
from hta_replay.collectives.clocks import Comparison, clock_offsets
from hta_replay.collectives.groups import Group
from hta_replay.collectives.names import UNKNOWN
from hta_replay.trace.model import ProcessEvents, Trace, events_by_run
from hta_replay.trace.notices import count_of

_POINT_TO_POINT = ["send", "recv"]
# In these, one rank can be done before another has begun.
_ONE_WAY = [*_POINT_TO_POINT, "broadcast", "reduce", "gather", "scatter"]
_CLOCK_SLACK_NS = 100_000


@dataclass(frozen=True, eq=False)
class Collectives:
    """The collectives of one run. Times are on the run's common clock.

    `calls` has the columns of `find_calls`, the call's `collective`, and `waits`: whether it was
    still running when the last rank arrived. `table` has a row for each collective: `operation`,
    `group`, `kind`, `size_bytes`, `arrival_ns` of its last rank, `transfer_ns` from then to the
    first end, `members` found, and `unmatched` if a loaded rank's call is missing.
    """

    processes: Sequence[ProcessEvents]
    world_size: int
    calls: pd.DataFrame
    table: pd.DataFrame
    groups: list[Group]
    clock_offsets_ns: dict[int, int]  # by process


def match_collectives(trace: Trace) -> list[Collectives]:
    """The collectives of each run."""
    return [_match_run(trace, processes) for processes in events_by_run(trace)]


def matching_notices(runs: Sequence[Collectives]) -> list[str]:
    unmatched = sum(int(run.table["unmatched"].sum()) for run in runs)
    notice = (
        f"{unmatched:,} of {count_of(sum(len(run.table) for run in runs), 'collective')} could not "
        "be found on every loaded rank, as happens at the edges of a recording. "
        "Waiting for a missing rank counts as transfer."
    )
    return [notice] if unmatched else []


def _match_run(trace: Trace, processes: Sequence[ProcessEvents]) -> Collectives:
    ranks = [events.process.rank if events.process.rank_known else 0 for events in processes]
    world_size = max(processes[0].process.metadata.world_size or 0, max(ranks) + 1)
    numbers: dict[Group, int] = {}
    found = [find_calls(events, trace.events, world_size, numbers) for events in processes]
    calls = pd.concat(found, ignore_index=True)
    groups = list(numbers)
    hosts = {events.index: events.process.metadata.host for events in processes}

    partner, comparisons = _line_up(calls, groups, hosts)
    offsets = clock_offsets(hosts, comparisons)
    for column in "start_ns", "end_ns":
        calls[column] -= calls["process"].map(offsets).to_numpy(dtype=np.int64)
    partner = np.where(_can_be_one(calls, partner), partner, np.arange(len(calls)))
    calls["collective"] = np.unique(partner, return_inverse=True)[1]
    arrival = calls.groupby("collective")["start_ns"].transform("max")
    slack = np.where(calls["operation"].isin(_ONE_WAY), 0, _CLOCK_SLACK_NS)
    calls["waits"] = calls["end_ns"] + slack >= arrival
    table = _one_row_each(calls)
    table["unmatched"] = table["members"] < _members_expected(calls, table, groups, set(ranks))
    return Collectives(processes, world_size, calls, table, groups, offsets)


def _line_up(
    calls: pd.DataFrame, groups: list[Group], hosts: dict[int, str]
) -> tuple[Ints, list[Comparison]]:
    """For each call, the first one found of its collective. And how the ranks' clocks compare."""
    partner = np.arange(len(calls))
    comparisons = []
    process, whole = calls["process"].to_numpy(), _as_series(calls)
    for channel in _channels(calls, groups):
        by_rank = [channel[process[channel] == p] for p in np.unique(process[channel])]
        reference, *others = sorted(by_rank, key=len, reverse=True)
        expected = Series(*(column[reference] for column in whole))
        first = int(process[reference[0]])
        beyond = []
        for rows in others:
            own = int(process[rows[0]])
            series = Series(*(column[rows] for column in whole))
            alignment = align(series, expected, same_clock=hosts[own] == hosts[first] != "")
            comparisons.append(Comparison(own, first, alignment))
            beyond.append((rows, np.arange(len(rows)) + alignment.shift))
        # Calls that the reference did not record still match each other.
        members = np.concatenate([reference, *(rows for rows, _ in beyond)])
        places = np.concatenate([np.arange(len(reference)), *(place for _, place in beyond)])
        _, first_at_place, place = np.unique(places, return_index=True, return_inverse=True)
        partner[members] = members[first_at_place][place]
    everyone = np.arange(len(calls))
    return np.where(agree(whole, everyone, whole, partner), partner, everyone), comparisons


def _as_series(calls: pd.DataFrame) -> Series:
    operation = calls["operation"].replace("recv", "send")
    # A kernel's name alone is vague: SendRecv also carries all-to-all, and barriers all-reduce.
    vague = operation.isin([UNKNOWN, "send_recv"]) | ~calls["launched"]
    sizes = calls["size_bytes"].mask(operation.isin(["all_to_all", "gather", "scatter"]))
    return Series(
        calls["end_ns"].to_numpy(), pd.factorize(operation.mask(vague))[0], sizes.to_numpy()
    )


def _channels(calls: pd.DataFrame, groups: list[Group]) -> list[Ints]:
    """Sets of calls that every rank in them makes in the same order."""
    sends, receives = (calls["operation"] == operation for operation in _POINT_TO_POINT)
    keys = pd.DataFrame(
        {
            "group": calls["group"],
            "source": np.select([sends, receives], [calls["rank"], calls["peer"]], -1),
            "destination": np.select([sends, receives], [calls["peer"], calls["rank"]], -1),
            # Batched sends and receives are not made by all ranks, and must not upset the rest.
            "batched": (calls["operation"] == "send_recv") & calls["launched"],
        }
    )
    by_key = keys.groupby(list(keys.columns)).indices
    shared = np.array([group.size != 1 for group in groups], dtype=bool)[calls["group"]]
    return [np.asarray(rows) for rows in by_key.values() if shared[rows[0]]]


def _can_be_one(calls: pd.DataFrame, partner: Ints) -> Flags:
    """Calls of one collective run at the same time, unless data flows one way only."""
    start, end = calls["start_ns"].to_numpy(), calls["end_ns"].to_numpy()
    apart = np.maximum(start - end[partner], start[partner] - end) > _CLOCK_SLACK_NS
    return np.asarray(~apart | calls["operation"].isin(_ONE_WAY).to_numpy())


def _one_row_each(calls: pd.DataFrame) -> pd.DataFrame:
    best_known_first = calls.sort_values("launched", ascending=False, kind="stable")
    table = best_known_first.groupby("collective").agg(
        operation=("operation", "first"),
        group=("group", "first"),
        kind=("kind", "first"),
        size_bytes=("size_bytes", "max"),
        arrival_ns=("start_ns", "max"),
        members=("row", "size"),
    )
    after_arrival = calls["end_ns"] >= table["arrival_ns"].to_numpy()[calls["collective"]]
    first_end = calls[after_arrival].groupby("collective")["end_ns"].min()
    return table.assign(transfer_ns=first_end - table["arrival_ns"])


def _members_expected(
    calls: pd.DataFrame, table: pd.DataFrame, groups: list[Group], loaded: set[int]
) -> Ints:
    in_group = np.array([sum(rank in g.ranks for rank in loaded) for g in groups], dtype=np.int64)
    peer = calls.groupby("collective")["peer"].first()
    pair = 1 + (peer.isin(loaded) | ((peer < 0) & (len(loaded) > 1)))
    return np.where(table["operation"].isin(_POINT_TO_POINT), pair, in_group[table["group"]])
