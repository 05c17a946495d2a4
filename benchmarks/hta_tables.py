"""How a table differs from HTA's recorded one, and the errors that no edit to a trace can imitate.

Each of those is checked by what it predicts: which cells may differ, and by how much.
"""

import numpy as np
import pandas as pd

from hta_replay.compat import TraceAnalysis

# Table: the file in the reference, and the columns that name a row
TABLES = {
    "steps": ("get_profiler_steps", ["step"]),
    "temporal": ("get_temporal_breakdown", ["rank"]),
    "overlap": ("get_comm_comp_overlap", ["rank"]),
    "types": ("get_gpu_kernel_breakdown.types", ["kernel_type"]),
    "kernels": ("get_gpu_kernel_breakdown.kernels", ["kernel_type", "name", "rank"]),
    "idle": ("get_idle_time_breakdown", ["rank", "stream", "idle_category"]),
    "queue": ("get_queue_length_summary", ["rank", "stream"]),
    "bandwidth": ("get_memory_bw_summary", ["rank", "name"]),
    "launches": ("get_cuda_kernel_launch_stats.summary", ["rank", "column"]),
    "path": ("critical_path_analysis.by_bound", ["rank", "bound_by"]),
}
_OF_CALLS = ["max (us)", "min (us)", "stddev", "mean (us)"]
_OF_TOTALS, _MINUS_ONE = "statistics over totals", "durations of -1"


def differing(theirs: pd.DataFrame, ours: pd.DataFrame, table: str) -> list[str]:
    """The columns that differ, or "rows". Rows must come in the same order too."""
    keys = TABLES[table][1]
    if ours.empty or theirs[keys].to_numpy().tolist() != ours[keys].to_numpy().tolist():
        return ["rows"]
    return [column for column in ours.columns.drop(keys) if not _same(theirs, ours, column).all()]


def remaining_causes(
    table: str, theirs: pd.DataFrame, ours: pd.DataFrame, t: TraceAnalysis, lost_us: int
) -> list[str]:
    """Those that explain the whole difference, or none.

    `lost_us` is the number of device events that HTA's rounding gives a duration of -1.
    """
    columns = differing(theirs, ours, table)
    if columns == ["rows"]:
        return []
    if table == "kernels" and _statistics_are_of_totals(theirs, ours):
        of_totals = [_OF_TOTALS] * (theirs["name"] == "others").any().item()
        if "sum (us)" not in columns:
            return of_totals
        return [*of_totals, _MINUS_ONE] if _within(theirs, ours, ["sum (us)"], lost_us) else []
    if table == "idle" and _gaps_keep_their_sign(theirs, t):
        return ["negative gaps"]
    if table == "queue" and _queues_differ_at_ties(theirs, ours, t):
        return ["order of ties"]
    if table == "bandwidth" and _rates_differ_in_residue(theirs, ours):
        return ["floating-point residue"]
    if table == "bandwidth":  # a copy that ends before it starts gives no point
        missed = ours["memory_bw_gbps_count"] - theirs["memory_bw_gbps_count"]
        return [_MINUS_ONE] if 0 < missed.sum() <= lost_us and (missed >= 0).all() else []
    if table in ("temporal", "types", "idle", "launches", "path"):
        return [_MINUS_ONE] if _within(theirs, ours, columns, lost_us) else []
    return []


def _within(theirs: pd.DataFrame, ours: pd.DataFrame, columns: list[str], most: int) -> bool:
    return bool(((theirs[columns] - ours[columns]).abs() <= most).all(axis=None))


def _same(theirs: pd.DataFrame, ours: pd.DataFrame, column: str) -> np.ndarray:
    return np.isclose(theirs[column], ours[column], rtol=1e-9, atol=1e-9, equal_nan=True)


def _statistics_are_of_totals(theirs: pd.DataFrame, ours: pd.DataFrame) -> bool:
    others = theirs["name"] == "others"
    beside_others = others.groupby([theirs["kernel_type"], theirs["rank"]]).transform("any")
    as_total = theirs[["max (us)", "min (us)", "mean (us)"]].eq(theirs["sum (us)"], axis=0)
    same = np.all([_same(theirs, ours, column) for column in _OF_CALLS], axis=0)
    same |= theirs["min (us)"] == -1
    return bool((same | others | (beside_others & as_total.all(axis=1))).all())


def _gaps_keep_their_sign(theirs: pd.DataFrame, t: TraceAnalysis) -> bool:
    """HTA's total is each start less the end of the row before, even where that is below 0."""
    overlapping = False
    for (rank, stream), total in theirs.groupby(["rank", "stream"])["idle_time"].sum().items():
        work = t.t.get_trace(rank).query(f"stream == {stream}").sort_values("ts", kind="stable")
        work = work[work["cat"] != t.t.symbol_table.get_sym_id_map().get("cuda_sync")]
        gaps = work["ts"] - work["end"].shift()
        overlapping |= (gaps < 0).any()
        if gaps.sum() != total:
            return False
    return overlapping


def _queues_differ_at_ties(theirs: pd.DataFrame, ours: pd.DataFrame, t: TraceAnalysis) -> bool:
    """A start that overtakes a launch of the same moment lowers one point by 2."""
    series = pd.concat(t.get_queue_length_time_series(t.t.get_ranks()), names=["rank"])
    at_once = series.groupby(["rank", "stream", "ts"]).size()
    most_swaps = (at_once**2 // 4).groupby(["rank", "stream"]).sum().to_numpy()
    lowered = (ours["queue_length_mean"] - theirs["queue_length_mean"]) * ours["queue_length_count"]
    swaps = lowered.to_numpy() / 2
    whole = np.allclose(swaps, swaps.round(), atol=1e-3)
    in_reach = ((swaps.round() >= 0) & (swaps.round() <= most_swaps)).all()
    return bool(_same(theirs, ours, "queue_length_count").all() and whole and in_reach)


def _rates_differ_in_residue(theirs: pd.DataFrame, ours: pd.DataFrame) -> bool:
    """Points of about 1e-16 add to the count, and nothing to the sum."""
    sums = [side["memory_bw_gbps_count"] * side["memory_bw_gbps_mean"] for side in (theirs, ours)]
    return bool(np.allclose(*sums, rtol=1e-3) and (theirs["memory_bw_gbps_min"] < 1e-12).any())
