"""Which records each record waits for. Whatever lies between them in the job becomes delay."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.flows.records import Listed
from hta_replay.predict.export.ancestors import (
    NONE,
    binding_predecessors,
    nearest_kept,
    predecessors,
)
from hta_replay.predict.export.uncalibrated import Replay

# Each of an all-to-all's n * n flows would otherwise list n flows of the one before.
_MOST_CLOSING_FLOWS = 8


def find_parents(replay: Replay, rows: pd.DataFrame) -> Listed:
    """`rows` has the expansion's flows, in their order, and then any kernels."""
    plan, expansion = replay.plan, replay.expansion
    row_of = np.full(len(plan.duration_ns) + 1, NONE)
    row_of[rows["task"]] = np.arange(len(rows))
    binding = binding_predecessors(plan, replay.schedule)
    nearest = row_of[nearest_kept(row_of[:-1] != NONE, binding)]

    row, entry = _entries(replay, rows, binding)
    place, before = predecessors(plan, entry)
    pairs = pd.DataFrame({"row": row[place], "parent": nearest[before]})
    pairs = pairs[pairs["parent"] != NONE].drop_duplicates()
    within = pd.DataFrame({"row": expansion.child, "parent": expansion.parent})
    pairs = pd.concat([within, pairs, _closing_flows(replay, rows, pairs)]).drop_duplicates()
    return Listed(pairs["row"].to_numpy(), pairs["parent"].to_numpy())


def _entries(replay: Replay, rows: pd.DataFrame, binding: Ints) -> tuple[Ints, Ints]:
    """Pairs of a row and a task whose waits are its own.

    A collective waits for its call on the same rank, and for the call that arrived last.
    """
    graph, calls = replay.graph, replay.run.calls
    kernels = np.arange(len(replay.expansion.flows), len(rows))
    opening = rows.iloc[replay.opening][["collective", "src"]].assign(row=replay.opening)
    by_call = calls[["collective"]].assign(
        src=replay.expansion.nodes[calls["rank"]], entry=graph.call_start_task
    )
    own = opening.merge(by_call, on=["collective", "src"])
    waiting_calls = graph.call_end_task[calls["waits"]]
    joining = np.append(replay.opening, kernels[rows["task"].iloc[kernels].isin(waiting_calls)])
    last = binding[graph.arrival_task[rows["collective"].to_numpy()[joining]]]
    first_task = rows["first_task"].to_numpy()[kernels] if len(kernels) else kernels
    row = np.r_[kernels, own["row"], joining]
    entry = np.r_[first_task, own["entry"], last].astype(np.int64)
    return row[entry != NONE], entry[entry != NONE]


def _closing_flows(replay: Replay, rows: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """A wait for a collective's latest flow is also one for its last flows into the same GPU.

    On another fabric, any of them may be the latest.
    """
    closing = rows.iloc[replay.closing][["collective", "dst", "finish_ns"]]
    closing = closing.assign(parent=replay.closing).sort_values("finish_ns", kind="stable")
    closing = closing.groupby(["collective", "dst"]).tail(_MOST_CLOSING_FLOWS)
    on_flows = pairs[pairs["parent"] < len(replay.expansion.flows)]
    waits = on_flows[["row"]].assign(
        collective=rows["collective"].to_numpy()[on_flows["parent"]],
        dst=rows["src"].to_numpy()[on_flows["row"]],
    )
    return waits.drop_duplicates().merge(closing, on=["collective", "dst"])[["row", "parent"]]
