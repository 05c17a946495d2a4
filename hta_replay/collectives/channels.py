"""Channels: sets of calls that every rank in them makes in the same order.

A group's collectives are one channel, and what one rank sends to another is one. A batch of sends
and receives is one kernel with an entry in several.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.collectives.align import Series, pair_up
from hta_replay.collectives.groups import Group
from hta_replay.collectives.names import ONE_WAY, POINT_TO_POINT, UNKNOWN
from hta_replay.trace.kinds import Kind

Channel = dict[int, Ints]  # each process's entries

# Ranks that make the same calls differ by no more at the edges of a recording.
_MOST_COUNT_RATIO = 1.4
# The ends of a send or an all-to-all can differ on one clock, so they say less about clocks.
_EVIDENCE_OF_UNEVEN_ENDS = 0.1


class Entries(NamedTuple):
    call: Ints
    peer: Ints  # the rank at the other end of a send or receive, else -1
    series: Series
    channels: list[Channel]  # the most telling of clocks first
    loose: Flags  # by call: in no channel, as its group or its peer is not known

    def by_process(self) -> Iterator[dict[int, Series]]:
        for channel in self.channels:
            yield {process: self.series.take(rows) for process, rows in channel.items()}


def find_entries(calls: pd.DataFrame, legs: pd.DataFrame, groups: list[Group]) -> Entries:
    """`legs` has the sends and receives whose peer is known."""
    has_legs = np.isin(np.arange(len(calls)), legs["call"])
    loose = _loose(calls, has_legs, groups)
    shared = np.array([group.size != 1 for group in groups], dtype=bool)[calls["group"]]
    whole = np.flatnonzero(shared & ~has_legs & ~loose & ~calls["only_sends"].to_numpy())

    def column(name: str, of_whole: int) -> Ints:
        return np.append(np.full(len(whole), of_whole), legs[name].to_numpy(dtype=np.int64))

    call = np.append(whole, legs["call"].to_numpy(dtype=np.int64))
    series = _as_series(calls).take(call)
    series.operation[len(whole) :], series.one_way[len(whole) :] = -1, True
    series.size_bytes[len(whole) :] = legs["bytes"]
    source, destination = column("source", -1), column("destination", -1)
    # SendRecv kernels without a label may not be made by all ranks, and must not upset the rest.
    apart = ((calls["operation"] == "send_recv") & calls["launched"]).to_numpy() & ~has_legs
    keys = np.stack((calls["group"].to_numpy()[call], source, destination, apart[call]))
    channels = _channels(keys, calls["process"].to_numpy()[call])
    uneven = series.one_way | calls["operation"].isin(["all_to_all", "send_recv"]).to_numpy()[call]
    evidence = np.where(uneven, _EVIDENCE_OF_UNEVEN_ENDS, 1)
    channels.sort(key=lambda each: -min(evidence[rows].sum() for rows in each.values()))
    peer = np.where(source == calls["rank"].to_numpy()[call], destination, source)
    return Entries(call, peer, series, channels, loose)


def line_up(entries: Entries) -> Ints:
    """For each entry, the first one found of its collective. The entries are on one clock."""
    partner, series = np.arange(len(entries.call)), entries.series
    for channel in entries.channels:
        known, *others = sorted(channel.values(), key=len, reverse=True)
        for rows in others:
            other = pair_up(series.take(rows), series.take(known))
            partner[rows] = np.where(other >= 0, known[other], rows)
            known = _with_new(known, rows, other, series.end_ns)
    return partner


def _with_new(known: Ints, rows: Ints, other: Ints, end_ns: Ints) -> Ints:
    """Put the calls that no rank had so far in their places, for later ranks to match."""
    lowest = np.maximum.accumulate(other) + 1
    highest = np.minimum.accumulate(np.where(other >= 0, other, len(known))[::-1])[::-1]
    by_time = np.searchsorted(np.maximum.accumulate(end_ns[known]), end_ns[rows])
    place = np.maximum.accumulate(np.clip(by_time, lowest, highest)[other < 0])
    return np.insert(known, place, rows[other < 0])


def _channels(keys: Ints, process: Ints) -> list[Channel]:
    order = np.lexsort((process, *keys))
    bounds = np.flatnonzero(np.diff(keys[:, order], axis=1).any(axis=0)) + 1
    channels = []
    for rows in np.split(order, bounds) if len(order) else []:
        members, first = np.unique(process[rows], return_index=True)
        channels.append(dict(zip(members.tolist(), np.split(rows, first[1:]), strict=True)))
    return channels


def _as_series(calls: pd.DataFrame) -> Series:
    operation = calls["operation"]
    # A kernel's name alone is vague: SendRecv also carries all-to-all, and barriers all-reduce.
    vague = operation.isin([UNKNOWN, "send_recv"]) | ~calls["launched"]
    return Series(
        (calls["start_ns"] - calls["after_send_ns"]).to_numpy(),
        calls["end_ns"].to_numpy(),
        pd.factorize(operation.mask(vague))[0],
        calls["size_bytes"].mask(operation.isin(["all_to_all", "gather", "scatter"])).to_numpy(),
        operation.isin(ONE_WAY).to_numpy(),
    )


def _loose(calls: pd.DataFrame, has_legs: Flags, groups: list[Group]) -> Flags:
    launched = calls["launched"].to_numpy()
    assumed = np.array([group.assumed for group in groups], dtype=bool)[calls["group"]]
    on_device = (calls["kind"] != Kind.HOST_COMMUNICATION).to_numpy()
    of_any_group = ~launched & assumed & (on_device & ~assumed).any()
    # Without a label, only the ranks' counts tell a pipeline's transfers from all-to-all.
    vague = (calls["operation"] == "send_recv").to_numpy() & ~has_legs
    counts = np.unique(calls["process"].to_numpy()[vague & launched], return_counts=True)[1]
    uneven = len(counts) > 0 and counts.max() > _MOST_COUNT_RATIO * counts.min()
    named = calls["operation"].isin(POINT_TO_POINT).to_numpy()
    in_pipeline = uneven | (~launched & (has_legs | named).any())
    return np.asarray(of_any_group | (named & ~has_legs) | (vague & in_pipeline))
