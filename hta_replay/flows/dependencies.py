"""What each flow waits for, under each reading of its lists. Ranks and flow ids never mix."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.flows.records import NOTHING_LISTED, FlowRecords, Listed, first_set

Depends = Literal["parents", "prev-ranks", "prev-ids", "none"]
MAY_BE_RANKS = "If prev holds ranks, as in SimAI's recordings, use --depends prev-ranks."


class Waits(NamedTuple):
    """Rows of the records: `after` waits until `before` has finished."""

    before: Ints
    after: Ints


def find_waits(records: FlowRecords, depends: Depends, nodes: int) -> Waits:
    if depends == "parents":
        return Waits(rows_of_ids(records, records.parents, "parent"), records.parents.row)
    if depends == "prev-ids":
        return Waits(rows_of_ids(records, records.prev, "prev", MAY_BE_RANKS), records.prev.row)
    if depends == "prev-ranks":
        return _latest_of_ranks(records, nodes)
    return Waits(*NOTHING_LISTED)


def rows_of_ids(
    records: FlowRecords, listed: Listed, role: str, remedy: str = "Add it, or remove the entry."
) -> Ints:
    rows: Ints = pd.Index(records.numbers("flow_id")).get_indexer(pd.Index(listed.value))
    if (entry := first_set(rows < 0)) is not None:
        problem = f"its {role} {listed.value[entry]} is not a flow_id of this file. {remedy}"
        raise records.origin.error(listed.row[entry], problem)
    return rows


def _latest_of_ranks(records: FlowRecords, nodes: int) -> Waits:
    """Of the flows that the rank sent or received, the one with the largest id below this one's."""
    after, rank = records.prev
    if (entry := first_set((rank < 0) | (rank >= nodes))) is not None:
        raise records.origin.error(
            after[entry],
            f"its prev {rank[entry]} is not a rank on this fabric. "
            "If prev holds flow ids, use --depends prev-ids.",
        )
    by_id = np.argsort(records.numbers("flow_id"))
    count, position = len(by_id), np.argsort(by_id)
    flows = np.flatnonzero(records.is_flow)
    # One key for each end of each flow: by rank, then by flow id. The -1 is nobody's.
    keys = [records.numbers(end)[flows] * count + position[flows] for end in ("src", "dst")]
    taken_part = np.sort(np.concatenate([[-1], *keys]))
    latest = taken_part[np.searchsorted(taken_part, rank * count + position[after]) - 1]
    found = latest // count == rank
    return Waits(by_id[latest[found] % count], after[found])
