"""From matched entries to collectives, each of which holds at most one call of a rank."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Ints
from hta_replay.collectives.channels import Entries
from hta_replay.collectives.groups import Group

_SAME_END_NS = 20_000


class Joined(NamedTuple):
    collective: Ints  # by call
    lacking: Flags  # by collective: a loaded rank's call was not found
    # A batch with several peers, and each of those, is a collective of its own that awaits others.
    waiter: Ints
    awaited: Ints


def join_calls(
    calls: pd.DataFrame, entries: Entries, partner: Ints, groups: list[Group], loaded: set[int]
) -> Joined:
    """`calls` needs the column `kernel`, which tells kernels of different names apart."""
    count, call = len(calls), entries.call
    is_leg, matched = entries.peer >= 0, partner != np.arange(len(partner))
    first = np.arange(count)
    first[call[~is_leg]] = call[partner[~is_leg]]

    pairs = np.stack((call, call[partner]))[:, is_leg & matched]
    one, other = np.unique(np.concatenate((pairs, pairs[::-1]), axis=1), axis=1)
    partners = np.bincount(one, minlength=count)
    couple = (partners[one] == 1) & (partners[other] == 1)
    first[one[couple]] = np.minimum(one, other)[couple]

    matched[partner[matched]] = True
    alone = call[is_leg & ~matched & np.isin(entries.peer, list(loaded))]
    expected = np.array([sum(rank in g.ranks for rank in loaded) for g in groups], dtype=np.int64)
    expected = np.where(entries.loose, min(len(loaded), 2), expected[calls["group"]])
    expected[calls["only_sends"]] = 1
    found = np.bincount(first, minlength=count)
    expected[call[is_leg]] = (found + np.isin(np.arange(count), alone))[first[call[is_leg]]]
    np.maximum.at(expected, first[alone], found[first[alone]] + 1)
    if entries.loose.any():
        first = _by_coincidence(calls, first, entries.loose, expected - found)
    heads, collective, members = np.unique(first, return_inverse=True, return_counts=True)
    return Joined(collective, members < expected[heads], one[~couple], other[~couple])


def _by_coincidence(calls: pd.DataFrame, first: Ints, loose: Flags, short_of: Ints) -> Ints:
    """A loose call belongs with the kernels of its name that end when it does and lack a rank."""
    seeking = calls.assign(first=first, loose=loose)[loose | (short_of[first] > 0)]
    seeking = seeking.sort_values(["kernel", "end_ns"])
    later = np.diff(seeking["end_ns"].to_numpy(), prepend=0) > _SAME_END_NS
    moment = np.cumsum(later | (np.diff(seeking["kernel"].to_numpy(), prepend=-1) != 0))
    seeking = seeking.assign(moment=moment)
    twice = seeking.duplicated(["moment", "process"]).groupby(moment).transform("any")
    seeking = seeking[~twice].sort_values("loose", kind="stable")
    head = seeking.groupby("moment")["first"].transform("first")[seeking["loose"]]
    joined = first.copy()
    joined[head.index] = head
    # The members of a collective may end at different moments, and one of them be of this rank.
    clash = pd.DataFrame({"head": joined, "process": calls["process"]}).duplicated(keep=False)
    return np.where(clash & loose, first, joined)
