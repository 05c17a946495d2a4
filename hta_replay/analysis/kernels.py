"""Which kernels took the most time."""

import numpy as np
import pandas as pd

from hta_replay.trace.kinds import LAST_DEVICE_WORK
from hta_replay.trace.model import Trace


def kernel_totals(trace: Trace) -> pd.DataFrame:
    """Device events by name over all ranks, longest total first.

    Columns: `name`, `kind`, `count`, `total_us`, `mean_us`, and `share_pct` of all the totals.
    """
    on_device = np.flatnonzero(trace.events["kind"].cat.codes <= LAST_DEVICE_WORK)
    work = trace.events[["name", "kind", "dur_ns"]].take(on_device)
    durations_us = work["dur_ns"] / 1000
    by_name = durations_us.groupby([work["name"], work["kind"]], observed=True)
    totals = by_name.agg(count="size", total_us="sum", mean_us="mean").reset_index()
    totals["share_pct"] = 100 * totals["total_us"] / (totals["total_us"].sum() or 1)
    return totals.sort_values("total_us", ascending=False, kind="stable", ignore_index=True)
