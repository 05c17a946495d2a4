"""How large the collectives' messages are, and how fast each size moved."""

import numpy as np
import pandas as pd

from hta_replay.analysis import collective_calls as each
from hta_replay.analysis.steps import rank_keys
from hta_replay.trace.model import Trace


def message_sizes(trace: Trace, *, by_step: bool = False) -> pd.DataFrame:
    """A row for each rank, `operation` and `up_to_bytes`: a size rounded up to a power of two.

    A size is the full buffer, as nccl-tests counts it. The other columns are `mean_bytes`, and
    sums as in `collective_groups`.
    """
    keys, runs = rank_keys(trace, by_step), each.matched_runs(trace)
    calls = pd.concat([each.calls_of(run, by_step) for run in runs], ignore_index=True)
    each.check_sizes(calls, "are left out", needed=True)
    calls = calls[calls["size_bytes"] > 0]
    calls["up_to_bytes"] = np.exp2(np.ceil(np.log2(calls["size_bytes"]))).astype(np.int64)
    totals = each.summed(calls, [*keys, "operation", "up_to_bytes"])
    totals.insert(len(keys) + 3, "mean_bytes", totals["total_bytes"] / totals["count"])
    totals.attrs["assumptions"] = (
        *each.group_assumptions(runs),
        *each.bandwidth_assumptions(trace, calls),
    )
    return totals
