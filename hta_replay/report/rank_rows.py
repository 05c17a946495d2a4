"""Which rows a table of ranks shows: all of a few ranks, or the spread and outliers of many."""

from collections.abc import Sequence

import pandas as pd

from hta_replay.report.summary import Summary, step_durations_us

SHARES = ["compute_us", "exposed_comm_us", "memory_us", "idle_us"]

_MOST_ROWS = 8
_MOST_OUTLIERS = 4
# An outlier is this many usual distances from the median, and at least the least distance.
_USUAL_DISTANCES = 5
_LEAST_POINTS = 2


def rank_rows(ranks: Sequence[Summary]) -> pd.DataFrame:
    """By label: `span_us`, `step_us`, `overlap_pct`, and `SHARES` in percent of the span."""
    figures = pd.DataFrame(ranks)
    labels = figures["rank"].astype(str)
    if figures["rank"].duplicated().any():
        labels = figures["run"].astype(str) + ":" + labels
    if figures["basis"].nunique() > 1:
        labels = labels.where(figures["basis"] == "device", labels + " (host)")
    rows = (100 * figures[SHARES]).div(figures["span_us"].where(figures["span_us"] > 0), axis=0)
    rows["overlap_pct"] = figures["overlap_pct"].where(figures["comm_us"] > 0)
    rows["span_us"] = figures["span_us"]
    rows["step_us"] = [step_durations_us([rank]).median() for rank in ranks]
    rows = rows.set_axis(labels)
    if len(rows) <= _MOST_ROWS:
        return rows
    if 1 < figures["run"].nunique() <= _MOST_ROWS:
        runs = rows.groupby((figures["run"].astype(str) + ":median").to_numpy())
        outliers = [_outliers(run) for _, run in runs if len(run) > 2]
        return pd.concat([runs.median(), *outliers]).head(_MOST_ROWS + _MOST_OUTLIERS)
    return pd.concat([rows.agg(["min", "median", "max"]), _outliers(rows)])


def _outliers(rows: pd.DataFrame) -> pd.DataFrame:
    times = rows[["span_us", "step_us"]]
    points = rows[SHARES].join(100 * times / times.median())
    distance = (points - points.median()).abs()
    threshold = (_USUAL_DISTANCES * distance.median()).clip(lower=_LEAST_POINTS)
    excess = (distance / threshold).max(axis=1)
    return rows.loc[excess[excess > 1].nlargest(_MOST_OUTLIERS).index]
