"""Analyze traces into rows. Small ones share one frame, which costs more to build than to fill."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from hta_replay.archive.figures import Figures
from hta_replay.archive.schema import TRACES, Cause
from hta_replay.archive.settings import Settings
from hta_replay.archive.shelf import Rows
from hta_replay.archive.tasks import Done, failure_columns, file_columns
from hta_replay.errors import InputError
from hta_replay.trace.file_names import by_product
from hta_replay.trace.frame import build_frames
from hta_replay.trace.kinds import name_pattern
from hta_replay.trace.links import found_steps, step_source
from hta_replay.trace.load import load, split_into_processes
from hta_replay.trace.model import Trace, events_by_process
from hta_replay.trace.notices import file_notices, timeline_notices
from hta_replay.trace.parsers.foreign import NotATraceError
from hta_replay.trace.read import CleanFile, ReadOptions, SkippedFile, read_file
from hta_replay.trace.saved.find import is_parquet
from hta_replay.trace.steps import with_found_steps
from hta_replay.trace.stored import TraceFile, UnreachableError, valid_text
from hta_replay.trace.values import SATURATED_NS

Row = dict[str, Any]
# Hears which of the files is being worked on, if one is, as a sign of progress.
Report = Callable[[int | None], None]

_READING_SECONDS = 1.5
_REPORT_SECONDS = 0.25
_FOUND_STEPS = "its steps are no ProfilerStep annotations, but were found ({})"
_PREDICTION = "is a prediction, not a measurement."


def trace_rows(files: Sequence[TraceFile], settings: Settings, report: Report) -> Done:
    began, figures = time.monotonic(), Figures(settings)
    rows: list[Row] = []
    clean: dict[int, CleanFile] = {}
    for place, file in enumerate(files):
        if rows and time.monotonic() - began > _READING_SECONDS:
            break
        report(place)
        rows.append(row := file_columns(file, settings))
        try:
            if is_parquet(file):
                row |= _of_saved(file, row["trace_id"], settings, figures)
            else:
                clean[place] = _read(file, settings, report if len(files) == 1 else None)
        except InputError as error:
            row |= failure_columns(_cause(error), str(error).removeprefix(f"{file.path}: "))
    # A pattern that one trace lacks would be refused for all that share its frame.
    groups = [{place: file} for place, file in clean.items()] if settings.step_pattern else [clean]
    for group in filter(None, groups):
        report(None)
        _fill(rows, group, settings, figures, report)
    tables: Rows = {"traces": pa.Table.from_pylist(rows, TRACES), **figures.tables()}
    return Done(len(rows), tables)


def _read(file: TraceFile, settings: Settings, report: Report | None) -> CleanFile:
    due = time.monotonic()

    def on_position(_: int) -> None:
        nonlocal due
        if report and time.monotonic() > due:
            report(0)
            due = time.monotonic() + _REPORT_SECONDS

    if not file.named and (reason := by_product(file.path.name)):
        raise NotATraceError(f"{reason}.")
    longest_ns = round(min(settings.max_duration_us * 1000, SATURATED_NS))
    options = ReadOptions("batched", longest_ns, (), raw_spans=True)
    result = read_file(replace(file, named=False), options, on_position if report else None)
    if isinstance(result, SkippedFile):
        is_there = file.place is not None or file.path.exists()
        raise (NotATraceError if is_there else UnreachableError)(f"{result.reason}.")
    if result.manifest and result.manifest.predicted:
        raise NotATraceError(_PREDICTION)
    return result


def _cause(error: InputError) -> Cause:
    if isinstance(error, UnreachableError) or isinstance(error.__cause__, UnreachableError):
        return "unreachable"
    return "not_a_trace" if isinstance(error, NotATraceError) else "damaged"


def _fill(
    rows: list[Row],
    clean: dict[int, CleanFile],
    settings: Settings,
    figures: Figures,
    report: Report,
) -> None:
    split = [split_into_processes([file]) for file in clean.values()]
    parts = [part for _, own, _ in split for part in own]
    events, sparse_args = build_frames(parts, settings.kernel_kinds, ())
    trace = Trace(events, (), tuple(p for processes, _, _ in split for p in processes), sparse_args)
    trace, about_steps = _with_steps(trace, settings.step_pattern)
    trace = _with_python_texts(trace)
    ranks, first = events_by_process(trace), 0
    for (place, file), (processes, _, _) in zip(clean.items(), split, strict=True):
        report(place)
        own = ranks[first : (first := first + len(processes))]
        notices = [*file_notices(file, settings.max_duration_us)]
        notices += [text for rank in own for text in timeline_notices(rank)]
        notices += about_steps
        notices += [_FOUND_STEPS.format(step_source(r)) for r in own if len(found_steps(r))]
        rows[place] |= figures.add(rows[place]["trace_id"], trace, own, file.raw)
        rows[place]["warnings"] = valid_text("\n".join(dict.fromkeys(notices))) or None


def _with_steps(trace: Trace, pattern: str | None) -> tuple[Trace, list[str]]:
    if pattern == "":
        return trace, []
    try:
        return with_found_steps(trace, name_pattern(pattern) if pattern else None)[0], []
    except InputError:
        return with_found_steps(trace, None)[0], ["has no event that matches the step pattern"]


def _with_python_texts(trace: Trace) -> Trace:
    """Picking a few out of Arrow's texts, as is done often for each trace, takes far longer."""
    events = trace.events.copy(deep=False)
    for name in "name", "input_dims", "input_types":
        coded = events[name].cat
        events[name] = pd.Categorical.from_codes(coded.codes, coded.categories.astype(object))
    texts = dict.fromkeys(trace.sparse_args.select_dtypes("category"), object)
    return replace(trace, events=events, sparse_args=trace.sparse_args.astype(texts))


def _of_saved(file: TraceFile, trace_id: int, settings: Settings, figures: Figures) -> Row:
    trace = load([replace(file, named=True)], **settings.of_load)
    if trace.assumptions:
        raise NotATraceError(_PREDICTION)
    row = figures.add(trace_id, trace, events_by_process(trace), None)
    return row | {"warnings": "\n".join(trace.warnings) or None}
