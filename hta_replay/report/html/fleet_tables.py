"""The tables of a fleet's page. Names come without the folder that they all share."""

from collections.abc import Sequence

from hta_replay.report import fleet_text
from hta_replay.report.fleet import Row
from hta_replay.report.fleet_text import SHARE_HEADERS, SHARES, hours_text, long_duration
from hta_replay.report.html.render import (
    Cell,
    Table,
    count_cell,
    label,
    left_out,
    share_cell,
)

_STYLES = dict(zip(SHARES, ("compute", "exposed_comm", "memory", "idle"), strict=True))


def all_tables(summary: Row, most: int) -> dict[str, Table]:
    folder = fleet_text.shared_folder(summary)
    devices, days, jobs = summary["devices"], summary["days"], summary["jobs"][:most]
    wasteful = summary["wasteful_jobs"][:most]
    return {
        "devices": _hours("device", devices[:most], len(devices), "largest"),
        "days": _hours("day", days[-most:], len(days), "last"),
        "jobs": _hours("job", jobs, summary["job_count"], "largest", folder),
        "wasteful_jobs": _wasteful(wasteful, folder),
        "steps": _steps(summary["iteration_times"] or {}),
        "buckets": _buckets(summary["buckets"]),
        "inflated": _inflated(summary["inflated"][:most], folder),
        "failures": _failures(summary["failures"], folder),
    }


def _name(text: str | None, folder: str) -> Cell:
    text = (text or fleet_text.UNKNOWN).removeprefix(folder)
    return Cell(text, tip=text, style="name")


def _hours_cell(hours: float) -> Cell:
    return Cell(hours_text(hours), hours)


def _time_cell(microseconds: float | None) -> Cell:
    return Cell("-") if microseconds is None else Cell(long_duration(microseconds), microseconds)


def _bar(row: Row, keys: Sequence[str], longest_hours: float, length: str) -> Cell:
    scale = row["gpu_hours"] / longest_hours if longest_hours else 0
    return Cell(key=row[length], bar=[(_STYLES[k], (row[k] or 0) * scale) for k in keys])


def _hours(key: str, rows: Sequence[Row], total: int, which: str, folder: str = "") -> Table:
    most, of_jobs = max((row["gpu_hours"] for row in rows), default=0), key == "job"
    cells = [
        [
            _name(row[key], folder) if of_jobs else label(row[key] or fleet_text.UNKNOWN),
            count_cell(row["traces"]),
            *([_time_cell(row["step_us"])] if of_jobs else []),
            _hours_cell(row["gpu_hours"]),
            *(share_cell(row[share]) for share in SHARES),
            _bar(row, list(SHARES), most, "gpu_hours")._replace(style="" if of_jobs else "wide"),
        ]
        for row in rows
    ]
    headers = (key, "traces", *["step"] * of_jobs, "GPU hours", *SHARE_HEADERS, "")
    return Table(headers, cells, left_out(len(rows), total, key, which))


def _wasteful(rows: Sequence[Row], folder: str) -> Table:
    most, parts = max((row["wasted_hours"] for row in rows), default=0), list(SHARES)[1:]
    finding = ["finding"] * any(row["finding"] for row in rows)
    cells = [
        [
            _name(row["job"], folder),
            *(_hours_cell(row[key]) for key in ("wasted_hours", "gpu_hours")),
            *(share_cell(row[share]) for share in parts),
            _bar(row, parts, most, "wasted_hours"),
            *(_name(row[key] or "-", "") for key in finding),
        ]
        for row in rows
    ]
    return Table(("job", "wasted hours", "of", *SHARE_HEADERS[1:], "", *finding), cells)


def _steps(times: Row) -> Table:
    cells = [list(map(_time_cell, times.values()))] if times else []
    return Table(list(map(fleet_text.percentile_name, times)), cells)


def _buckets(rows: Sequence[Row]) -> Table:
    most = max(row["traces"] for row in rows) or 1
    cells = [
        [
            Cell(row["bucket"], row["from_us"], style="text"),
            count_cell(row["traces"]),
            Cell(key=row["traces"], bar=[("compute", 100 * row["traces"] / most)], style="wide"),
            *(_hours_cell(row[key]) for key in ("raw_gpu_hours", "gpu_hours")),
        ]
        for row in rows
    ]
    return Table(("raw duration", "traces", "", "GPU hours before cleaning", "after"), cells)


def _inflated(rows: Sequence[Row], folder: str) -> Table:
    cells = [
        [
            _name(row["path"], folder),
            *(_time_cell(row[key]) for key in ("raw_duration_us", "duration_us")),
            *(_hours_cell(row[key]) for key in ("raw_gpu_hours", "gpu_hours")),
        ]
        for row in rows
    ]
    return Table(("file", "raw duration", "cleaned", "raw GPU hours", "cleaned"), cells)


def _failures(rows: Sequence[Row], folder: str) -> Table:
    cells = [
        [
            label(row["cause"] or fleet_text.UNKNOWN),
            count_cell(row["traces"]),
            _name(fleet_text.failure_text(row, folder), ""),
        ]
        for row in rows
    ]
    return Table(("cause", "traces", "the first"), cells)
