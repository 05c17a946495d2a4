"""A fleet's totals for the terminal."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from hta_replay.report import fleet_text
from hta_replay.report.fleet import Row
from hta_replay.report.fleet_text import SHARE_HEADERS, SHARES, hours_text, long_duration
from hta_replay.report.widgets import add_row, heading, line, new_table

_PERCENTILES = ("p10_us", "p50_us", "p90_us", "p99_us", "p100_us")
_LONGEST_NAME = 200


def fleet_screen(summary: Row, most_rows: int) -> Iterator[RenderableType]:
    yield line("Read", fleet_text.counts_text(summary))
    hours, raw_hours = hours_text(summary["gpu_hours"]), hours_text(summary["raw_gpu_hours"])
    yield line("GPU hours", f"{hours} recorded; {raw_hours} before cleaning")
    yield line("Dropped", fleet_text.dropped_text(summary))
    for title, key in ("GPU time", "shares"), ("Host-only", "host_shares"):
        if shares := summary[key]:
            yield line(title, ", ".join(f"{n} {_percent(shares[k])}" for k, n in SHARES.items()))
    if times := summary["iteration_times"]:
        shown = (f"{fleet_text.percentile_name(k)} {long_duration(times[k])}" for k in _PERCENTILES)
        yield line("Steps", ", ".join(shown))
    if folder := fleet_text.shared_folder(summary):
        yield line("Under", folder)

    def name(path: str) -> str:
        return path.removeprefix(folder)[-_LONGEST_NAME:]

    yield from _buckets(summary["buckets"])
    if rows := summary["inflated"][:most_rows]:
        yield heading("Traces that cleaning shortened most")
        table = _table("file", "raw", "cleaned")
        for row in rows:
            times = (long_duration(row[key]) for key in ("raw_duration_us", "duration_us"))
            add_row(table, name(row["path"]), *times)
        yield table
    devices, days, jobs = summary["devices"], summary["days"], summary["jobs"]
    yield from _hours("device", devices[:most_rows], len(devices), "largest", str)
    yield from _hours("day", days[-most_rows:], len(days), "last", str)
    yield from _hours("job", jobs[:most_rows], summary["job_count"], "largest", name)
    yield from _wasteful(summary["wasteful_jobs"][:most_rows], name)
    if summary["failures"]:
        yield heading("Failures")
        table = _table("cause", "traces")
        table.add_column("the first", overflow="fold")
        for row in summary["failures"]:
            text = fleet_text.failure_text(row, folder)[: 2 * _LONGEST_NAME]
            add_row(table, row["cause"] or "unknown", f"{row['traces']:,}", text)
        table.columns[0].no_wrap = True
        yield table


def _table(first: str, *others: str) -> Table:
    table = new_table(first, *others)
    table.columns[0].overflow = "fold"  # a path's end is what tells it from the next
    return table


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%"


def _buckets(rows: Sequence[Row]) -> Iterator[RenderableType]:
    yield heading("Traces by raw duration")
    table = _table("duration", "traces", "GPU hours before cleaning", "after")
    for row in rows:
        hours = hours_text(row["raw_gpu_hours"]), hours_text(row["gpu_hours"])
        add_row(table, row["bucket"], f"{row['traces']:,}", *hours)
    yield table


def _hours(
    key: str, rows: Sequence[Row], total: int, which: str, name: Callable[[str], str]
) -> Iterator[RenderableType]:
    if not rows:
        return
    note = f"the {which} {len(rows):,} of {total:,}" if len(rows) < total else ""
    yield heading(f"GPU hours by {key}", note)
    table = _table(key, "traces", "hours", *SHARE_HEADERS)
    for row in rows:
        figures = f"{row['traces']:,}", hours_text(row["gpu_hours"])
        shares = (_percent(row[share]) for share in SHARES)
        add_row(table, name(row[key] or fleet_text.UNKNOWN), *figures, *shares)
    yield table


def _wasteful(rows: Sequence[Row], name: Callable[[str], str]) -> Iterator[RenderableType]:
    if not rows:
        return
    yield heading("Jobs that waste most", "GPU hours in which no compute ran")
    table = _table("job", "wasted", "of", *SHARE_HEADERS[1:])
    for row in rows:
        hours = hours_text(row["wasted_hours"]), hours_text(row["gpu_hours"])
        add_row(table, name(row["job"]), *hours, *(_percent(row[s]) for s in list(SHARES)[1:]))
    yield table
    for row in rows:
        if row["finding"]:
            yield line("Finding", f"{name(row['job'])}: {row['finding']}")
