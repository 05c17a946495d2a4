"""A `Fleet` as plain data for `--json`, and the wording that its screen and its page share."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hta_replay.archive.fleet import Fleet
from hta_replay.report.text import duration, significant
from hta_replay.trace.notices import count_of

Row = dict[str, Any]

SHARES = {
    "compute_pct": "compute",
    "comm_pct": "exposed comm",
    "io_pct": "I/O",
    "idle_pct": "idle",
}
UNKNOWN = "(unknown)"
_LONG_UNITS = {"years": 365 * 86_400e6, "days": 86_400e6, "h": 3600e6, "min": 60e6}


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


def counts_text(summary: Row) -> str:
    host_only = summary["host_shares"]
    return (
        f"{count_of(summary['traces'], 'trace')} of {count_of(summary['job_count'], 'job')}; "
        f"{summary['failed']:,} failed"
        + (f", {host_only['traces']:,} host-only" if host_only else "")
    )


def dropped_text(summary: Row) -> str:
    reasons = [f"{n:,} {why.replace('_', ' ')}" for why, n in summary["dropped"].items() if n]
    if not reasons:
        return "no events"
    return f"events in {count_of(summary['cleaned'], 'trace')}: {', '.join(reasons)}"


def failure_text(row: Row, folder: str) -> str:
    path, error = row["example_path"], row["example_error"] or ""
    return f"{path.removeprefix(folder)}: {error.removeprefix(f'{path}: ')}"


def hours_text(hours: float) -> str:
    return f"{hours:.1e}" if 0 < hours < 1e-6 else significant(hours)


def long_duration(microseconds: float) -> str:
    for unit, size in _LONG_UNITS.items():
        if microseconds >= 2 * size:
            return f"{significant(microseconds / size)} {unit}"
    return duration(microseconds)


def percentile_name(key: str) -> str:
    name = key.removesuffix("_us")
    return {"p0": "min", "p50": "median", "p100": "max"}.get(name, name)


def shared_folder(summary: Row) -> str:
    """What all the names of jobs and files begin with, up to a slash. Tables leave it out."""
    names: Sequence[str] = [
        *(row["job"] for row in summary["jobs"] + summary["wasteful_jobs"]),
        *(row["path"] for row in summary["inflated"]),
        *(row["example_path"] for row in summary["failures"]),
    ]
    start = os.path.commonprefix(names)  # noqa: RUF071 (they may be URLs, or no paths at all)
    return start[: start.rfind("/") + 1]
