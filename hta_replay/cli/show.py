"""`hta-replay show`."""

import inspect
import shutil
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hta_replay.cli import options
from hta_replay.cli.output import print_summary
from hta_replay.cli.targets import check_image, check_output
from hta_replay.errors import InputError, TraceWarning
from hta_replay.report.catalogue import CATALOGUE, Analysis
from hta_replay.report.text import printable
from hta_replay.trace.defaults import MAX_DURATION_US

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 40
_MOST_LISTED = 12


def _number(about: str) -> Any:
    return typer.Option(metavar="N", min=0, help=about, show_default=False)


def show(
    name: Annotated[
        str | None, typer.Argument(metavar="ANALYSIS", help="Leave it out to list them.")
    ] = None,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH", help="Trace files, folders or globs.")
    ] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of a table.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.", readable=False),
    ] = None,
    by_step: Annotated[bool, typer.Option("--by-step", help="Give each step its rows.")] = False,
    step: Annotated[int | None, _number("Only this step.")] = None,
    rank: Annotated[int | None, _number("Only this rank's rows.")] = None,
    operator: Annotated[
        str | None, typer.Option(metavar="NAME", help="For kernel-sequences: whose kernels.")
    ] = None,
    top: Annotated[
        int | None, _number(f"Print only the first N rows; 0 for all. A table has {_MOST_ROWS}.")
    ] = None,
    parser: options.Parser = "batched",
    max_duration_us: options.MaxDuration = MAX_DURATION_US,
    kernel_kind: options.KernelKinds = None,
    step_pattern: options.StepPattern = None,
) -> None:
    """Show one analysis as a table, CSV, JSON or plot."""
    if name is None:
        print(_listing(), flush=True)
        return
    analysis = _named(name)
    if not paths:
        raise typer.BadParameter("Name at least one trace file or folder.", param_hint="PATH")
    if as_json and as_csv:
        raise typer.BadParameter("Choose either it or --json.", param_hint="--csv")
    check_image(plot, "--plot")
    check_output(plot, paths)
    keywords = _keywords(analysis, by_step, step, operator)
    trace = options.load_trace(paths, parser, max_duration_us, kernel_kind, step_pattern)
    with warnings.catch_warnings(record=True, action="always", category=TraceWarning) as issued:
        frame = analysis.function(trace, **keywords)
    frame = _only(_only(frame, "rank", rank), "step", None if "step" in keywords else step)
    if plot:
        from hta_replay.report.frame_files import save_plot

        save_plot(frame, analysis.name, plot)
    own = [str(each.message) for each in issued if each.category is TraceWarning]
    _print(analysis, frame, list(dict.fromkeys([*trace.warnings, *own])), as_json, as_csv, top)


def _listing() -> str:
    width = max(map(len, CATALOGUE))
    rows = [f"  {n.replace('_', '-'):<{width}}  {each.about}" for n, each in CATALOGUE.items()]
    return "\n".join(["hta-replay show ANALYSIS PATH..., where ANALYSIS is one of", "", *rows])


def _named(name: str) -> Analysis:
    if analysis := CATALOGUE.get(name.lower().replace("-", "_")):
        return analysis
    print(f"error: There is no analysis '{printable(name)}'.\n\n{_listing()}", file=sys.stderr)
    raise typer.Exit(2)


def _keywords(
    analysis: Analysis, by_step: bool, step: int | None, operator: str | None
) -> dict[str, Any]:
    taken = dict(inspect.signature(analysis.function).parameters)
    del taken["trace"]
    if step is not None and "step" not in taken:
        by_step, step = True, None  # the others' rows are dropped afterwards
    always_by_step = "step" in analysis.columns.split() and "by_step" not in taken
    given = {
        "by_step": (by_step and not always_by_step) or None,
        "step": step,
        "operator": operator,
    }
    name = analysis.name.replace("_", "-")
    for keyword, value in given.items():
        flag = "--by-step or --step" if keyword == "by_step" else f"--{keyword}"
        if value is not None and keyword not in taken:
            raise typer.BadParameter(f"{name} has no use for it.", param_hint=flag)
        if value is None and keyword in taken and taken[keyword].default is inspect.Parameter.empty:
            raise typer.BadParameter(f"{name} needs it.", param_hint=flag)
    return {keyword: value for keyword, value in given.items() if value is not None}


def _only(frame: "pd.DataFrame", column: str, number: int | None) -> "pd.DataFrame":
    if number is None:
        return frame
    present = sorted(set(frame[column].dropna().tolist()) - {-1}) if column in frame else []
    if number not in present:
        listed = ", ".join(map(str, present[:_MOST_LISTED])) + ", ..." * bool(
            present[_MOST_LISTED:]
        )
        raise InputError(f"No row has {column} {number}. The {column}s are: {listed or 'none'}.")
    return frame[frame[column] == number]


def _print(
    analysis: Analysis,
    frame: "pd.DataFrame",
    notices: list[str],
    as_json: bool,
    as_csv: bool,
    top: int | None,
) -> None:
    from hta_replay.report.frame_files import csv_text, json_rows
    from hta_replay.report.frame_screen import frame_screen

    first = frame.head(top or len(frame))
    assumptions = list(frame.attrs.get("assumptions", ()))
    if as_csv:
        print_summary({"warnings": [*assumptions, *notices]}, lambda _: [], as_json=False)
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        print(csv_text(first), end="", flush=True)
        return
    summary = {
        "schema": 1,
        "analysis": analysis.name,
        "rows": json_rows(first) if as_json else [],
        "assumptions": assumptions,
        "warnings": notices,
    }
    most_rows, width = _MOST_ROWS if top is None else top, shutil.get_terminal_size().columns
    screen = frame_screen(frame, analysis.columns.split(), most_rows, width)
    print_summary(summary, lambda _: screen, as_json)
