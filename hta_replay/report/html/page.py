"""`analyze --html`: one file that needs nothing else."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from hta_replay.analysis.collectives import collective_totals
from hta_replay.analysis.diff_steps import Basis, basis_of
from hta_replay.analysis.kernels import kernel_totals
from hta_replay.collectives.match import Collectives, match_collectives
from hta_replay.errors import writing
from hta_replay.report.html import overview, steps, tables
from hta_replay.report.html.lanes import Timeline, timeline_of
from hta_replay.report.html.render import Missing, asset, left_out, render
from hta_replay.report.html.traffic import traffic_grids
from hta_replay.report.summary import Summary
from hta_replay.trace.model import Trace

# These, and the limits in each part, keep a page below 5 MB whatever the trace.
_MOST_RANKS = 128
_MOST_ROWS = 100
_MOST_RUNS = 2
_MOST_MARKS = 32_000
_MOST_FINDINGS = 20
_MOST_WARNINGS = 40

_NO_WORK = Missing("The trace has no kernels or operators that take time.")


def write_report(trace: Trace, summary: Summary, path: Path) -> None:
    page = report_html(trace, summary)
    with writing(path):
        path.write_text(page, encoding="utf-8")


def report_html(trace: Trace, summary: Summary) -> str:
    """`summary` is the trace's, from `analyze`. If that has no replay, the page has none."""
    ranks, runs, basis = summary["ranks"], match_collectives(trace), basis_of([trace])
    parts = steps.step_parts(trace, basis)
    kernels = kernel_totals(trace)
    collectives = collective_totals(runs).astype({"size_bytes": "Int64"})
    title, folder = _title_and_folder([rank["file"] for rank in ranks])
    devices = dict.fromkeys(process.metadata.device for process in trace.processes)
    script = asset("report.js")
    return render(
        "report.html",
        title=title,
        subtitle=" · ".join([*filter(None, list(devices)[:3]), overview.loaded_text(ranks)]),
        figures=list(overview.key_figures(ranks, summary["gpu_hours"])),
        findings=overview.findings_of(summary)[:_MOST_FINDINGS],
        why_no_findings=overview.why_no_findings(summary),
        basis=basis,
        ranks=tables.rank_table(ranks, _MOST_RANKS),
        steps=steps.NO_STEPS if basis == "span" else steps.step_table(parts),
        compute_grid=None if basis == "span" else steps.compute_grid(parts),
        timelines=_timelines(runs[:_MOST_RUNS], parts, basis, summary["findings"]) or _NO_WORK,
        kernels=tables.kernel_table(_first_records(kernels), len(kernels)),
        collectives=tables.collective_table(_first_records(collectives), len(collectives)),
        traffic=traffic_grids(trace, _MOST_RUNS),
        what_ifs=_what_ifs(trace, runs, summary, basis),
        several_runs=len(runs) > 1,
        runs_left_out=left_out(_MOST_RUNS, len(runs), "run"),
        files=tables.file_table(ranks, _MOST_RANKS),
        warnings=[text.replace(folder, "") for text in summary["warnings"][:_MOST_WARNINGS]],
        warning_count=len(summary["warnings"]),
        replay=summary["replay"],
        version=version("hta-replay"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _title_and_folder(files: Sequence[str]) -> tuple[str, str]:
    """The folder is left out of the page, which is made to be passed on."""
    start = os.path.commonprefix(list(files))  # noqa: RUF071 (paths may be relative or not)
    folder = start[: start.rfind(os.sep) + 1]
    title = Path(files[0]).name if len(set(files)) == 1 else Path(folder).resolve().name
    return title, folder if folder != os.sep else ""


def _first_records(frame: pd.DataFrame) -> list[Any]:
    first = frame.head(_MOST_ROWS)
    return first.astype(object).where(first.notna(), None).to_dict("records")


def _timelines(
    runs: Sequence[Collectives], parts: pd.DataFrame, basis: Basis, findings: Sequence[Summary]
) -> dict[int, Timeline]:
    timelines = {}
    for run in runs:
        number = run.processes[0].process.run
        blamed = [each["rank"] for each in findings if each["run"] == number]
        if len(own := parts[parts["run"] == number]):
            timelines[number] = timeline_of(run, own, basis, blamed, _MOST_MARKS // len(runs))
    return {number: timeline for number, timeline in timelines.items() if timeline.lanes}


def _what_ifs(trace: Trace, runs: Sequence[Collectives], summary: Summary, basis: Basis) -> object:
    if summary["replay"] is None:
        return Missing("What-ifs come from replays, which were turned off.")
    if not summary["replay"]["measured_us"]:
        return _NO_WORK
    from hta_replay.report.html.what_ifs import what_ifs_of  # loads the compiler

    return what_ifs_of(trace, runs, summary, on_device=basis == "device_step")
