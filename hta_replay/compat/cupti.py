"""Kernels with CUPTI's counters, and the operators that launched them."""

import warnings

import numpy as np
import pandas as pd

from hta_replay.analysis.nesting import parents, stacks
from hta_replay.compat.frame import parsed_frame
from hta_replay.compat.launches import around
from hta_replay.compat.rank import Rank
from hta_replay.errors import TraceWarning
from hta_replay.trace.counters import counter_values
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import pick
from hta_replay.trace.schema import COUNTER_CATEGORY


def counters_with_operators(rank: Rank) -> pd.DataFrame | None:
    """Such kernels have no correlation id, so they are paired with launches by their order."""
    events, kernels = rank.events, rank.of_category(COUNTER_CATEGORY)
    if not len(kernels):
        return None
    calls = events.named(lambda name: "Launch" in name and "Kernel" in name, Kind.API_CALL)
    if len(calls) != len(kernels):
        warnings.warn(
            f"Rank {rank.number} is left out: its {len(kernels)} kernels with counters can't be "
            f"paired with its {len(calls)} launches.",
            TraceWarning,
            stacklevel=3,
        )
        return None
    operators = rank.in_file_order(rank.of_category("cpu_op"))
    parent = np.full(len(events.start), -1)
    spans = events.thread(operators), events.start[operators], events.end(operators)
    parent[operators] = pick(operators, parents(*spans))
    levels = stacks(parent, around(rank, operators, calls))[::-1]
    names = np.array([pick(events.name, level) for level in levels]).reshape(-1, len(calls))
    distinct, of_kernel = np.unique(names.T, axis=0, return_inverse=True)
    texts = [rank.symbols.texts(stack[stack >= 0]).tolist() for stack in distinct]
    stack = pd.Series(texts).take(of_kernel.ravel()).map(list).reset_index(drop=True)

    table = parsed_frame(rank, kernels).reset_index(drop=True)
    rank.symbols.decode_df(table, create_new_columns=False)
    return table.join(counter_values(events).reindex(kernels).reset_index(drop=True)).assign(
        index_runtime=rank.position[calls],
        op_stack=stack,
        top_level_op=stack.str[0].fillna(""),
        bottom_level_op=stack.str[-1].fillna(""),
    )
