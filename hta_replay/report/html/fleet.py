"""`fleet --html`, and what a `Fleet` shows in a notebook."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from hta_replay.archive.fleet import Fleet
from hta_replay.report import fleet_text
from hta_replay.report.fleet import Row, summarize
from hta_replay.report.fleet_text import hours_text, long_duration
from hta_replay.report.html import fleet_tables as tables
from hta_replay.report.html.overview import Figure
from hta_replay.report.html.render import Table, render_page
from hta_replay.whole_file import whole_file

_PAGE_ROWS = 1000
_CARD_ROWS = 5


def write_page(summary: Row, dataset: str, path: Path) -> None:
    page = render_page(
        "fleet.html",
        title=f"Fleet: {PurePosixPath(dataset.partition('?')[0]).name or 'all traces'}",
        subtitle=fleet_text.counts_text(summary),
        figures=list(_figures(summary)),
        warnings=summary["warnings"],
        dropped=fleet_text.dropped_text(summary),
        steps=summary["steps"],
        tables=tables.all_tables(summary, _PAGE_ROWS),
    )
    with whole_file(path) as draft:
        draft.write_text(page, encoding="utf-8")


def card_parts(result: Fleet) -> tuple[str, list[Figure], dict[str, Table], Sequence[str]]:
    summary = summarize(result)
    own = tables.all_tables(summary, _CARD_ROWS)
    shown = {
        "GPU hours by job": own["jobs"],
        "Jobs that waste most": own["wasteful_jobs"],
        "Traces by raw duration": own["buckets"],
        "Failures": own["failures"],
    }
    return fleet_text.counts_text(summary), list(_figures(summary)), shown, result.warnings


def _figures(summary: Row) -> Iterator[Figure]:
    raw = f"{hours_text(summary['raw_gpu_hours'])} before cleaning"
    yield Figure("GPU hours", hours_text(summary["gpu_hours"]), raw)
    if times := summary["iteration_times"]:
        slow = f"p99 {long_duration(times['p99_us'])}"
        yield Figure("Median step", long_duration(times["p50_us"]), slow)
    shares = summary["shares"] or summary["host_shares"]
    of_what = "of GPU time" if summary["shares"] else "of host time"
    for key, name in fleet_text.SHARES.items():
        if shares and shares[key] is not None:
            yield Figure(name[0].upper() + name[1:], f"{shares[key]:.1f}%", of_what)
