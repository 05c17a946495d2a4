"""A `Fleet` as plain data for `--json`."""

from typing import Any

from hta_replay.archive.fleet import Fleet
from hta_replay.report.records import finite_records

Row = dict[str, Any]


def summarize(result: Fleet) -> Row:
    shares = {row.pop("basis"): row for row in finite_records(result.shares)}
    times = {
        f"p{r['percentile']}_us": r["duration_us"] for r in finite_records(result.iteration_times)
    }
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
        "buckets": finite_records(result.buckets),
        "failures": finite_records(result.failures),
        "devices": finite_records(result.devices),
        "days": finite_records(days),
        "jobs": finite_records(result.jobs),
        "wasteful_jobs": finite_records(result.wasteful_jobs),
        "inflated": finite_records(result.inflated),
        "warnings": list(result.warnings),
    }
