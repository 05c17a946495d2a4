"""Who sends how much to whom, where the trace says so: all-to-all, sends and receives."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats, Ints, spread
from hta_replay.collectives.groups import Group
from hta_replay.collectives.names import POINT_TO_POINT

_WHOLE_LIST = r"\[\s*[0-9]{1,15}(?:\s*,\s*[0-9]{1,15})*\s*\]"
_ONLY_NUMBERS = str.maketrans("[],", "   ")
_KEYS = ["call", "source", "destination"]


def find_legs(calls: pd.DataFrame, batched: pd.DataFrame) -> pd.DataFrame:
    """Each `call`'s traffic with each known peer: `source`, `destination` and `bytes`.

    `batched` has the sends and receives of the calls that carry several.
    """
    single = np.flatnonzero(calls["operation"].isin(POINT_TO_POINT))
    parts = calls.iloc[single].assign(call=single)
    if len(batched):
        numbered = calls[["process", "row"]].assign(call=np.arange(len(calls)))
        parts = pd.concat([parts, batched.merge(numbered, on=["process", "row"])])
    rank, peer = parts["rank"].to_numpy(), parts["peer"].to_numpy()
    sends = (parts["operation"] == "send").to_numpy()
    legs = pd.DataFrame(
        {
            "call": parts["call"].to_numpy(),
            "source": np.where(sends, rank, peer),
            "destination": np.where(sends, peer, rank),
            "bytes": parts["size_bytes"].to_numpy(),
        }
    ).iloc[np.flatnonzero((peer >= 0) & (peer != rank))]
    return legs.groupby(_KEYS).sum(min_count=1).reset_index() if len(legs) else legs


def find_splits(calls: pd.DataFrame, legs: pd.DataFrame, groups: list[Group]) -> pd.DataFrame:
    """What each all-to-all with recorded splits, and each batch, sends to each other rank."""
    rank = calls["rank"].to_numpy()
    in_batch = (calls["operation"] == "send_recv").to_numpy()[legs["call"]]
    sent = legs[in_batch & (legs["source"] == rank[legs["call"]])]
    call, destination, share = _shares(calls, groups)
    call = np.append(call, sent["call"])
    splits = pd.DataFrame(
        {
            "collective": calls["collective"].to_numpy()[call],
            "source": rank[call],
            "destination": np.append(destination, sent["destination"]),
            "bytes": np.append(
                calls["size_bytes"].to_numpy()[call[: len(share)]] * share, sent["bytes"]
            ).round(),
        }
    )
    splits = splits[(splits["bytes"] > 0) & (splits["source"] != splits["destination"])]
    return splits.sort_values("collective", kind="stable", ignore_index=True)


def _shares(calls: pd.DataFrame, groups: list[Group]) -> tuple[Ints, Ints, Floats]:
    """Splits count rows or elements. A list that was cut short can't be used."""
    call = np.flatnonzero((calls["operation"] == "all_to_all") & (calls["in_splits"].str.len() > 2))
    if not len(call):
        return call, call, np.zeros(0)
    texts, group = calls["in_splits"].iloc[call], calls["group"].to_numpy()[call]
    members = np.array([len(each.ranks) for each in groups])
    whole = (
        texts.str.fullmatch(_WHOLE_LIST) & (texts.str.count(",") + 1 == members[group])
    ).to_numpy(dtype=bool)
    call, group = call[whole], group[whole]
    counts = np.array(" ".join(texts[whole]).translate(_ONLY_NUMBERS).split(), dtype=np.float64)
    owner, place = spread(members[group])
    used, group = np.unique(group, return_inverse=True)
    ranks = np.concatenate([call[:0], *(groups[number].ranks for number in used)])
    first = np.cumsum(members[used]) - members[used]
    total = np.bincount(owner, counts)[owner]
    return call[owner], ranks[first[group][owner] + place], counts / np.maximum(total, 1)
