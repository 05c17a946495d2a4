"""A `Fleet` as plain data for `--json`."""

from typing import Any

import numpy as np
import pandas as pd

from hta_replay.archive.fleet import Fleet

Row = dict[str, Any]


def summarize(result: Fleet) -> Row:
    shares = {row.pop("basis"): row for row in _rows(result.shares)}
    times = {f"p{r['percentile']}_us": r["duration_us"] for r in _rows(result.iteration_times)}
    days = result.days.assign(day=result.days["day"].dt.strftime("%Y-%m-%d"))
    return {
        "schema": 1,
        "traces": result.traces,
        "failed": result.failed,
        "job_count": result.job_count,
        "gpu_hours": result.gpu_hours,
        "raw_gpu_hours": result.raw_gpu_hours,
        "cleaned": result.cleaned,
        "dropped": result.dropped,
        "shares": shares.get("device"),
        "host_shares": shares.get("host"),
        "steps": result.steps,
        "iteration_times": times or None,
        "buckets": _rows(result.buckets),
        "failures": _rows(result.failures),
        "devices": _rows(result.devices),
        "days": _rows(days),
        "jobs": _rows(result.jobs),
        "wasteful_jobs": _rows(result.wasteful_jobs),
        "inflated": _rows(result.inflated),
        "warnings": list(result.warnings),
    }


def _rows(frame: pd.DataFrame) -> list[Any]:
    known = frame.notna() & (frame != np.inf)
    return frame.astype(object).where(known, None).to_dict("records")
