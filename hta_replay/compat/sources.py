"""From HTA's ways to name files to one `Trace`, with one process for each rank."""

import glob
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags
from hta_replay.compat.file_details import read_details
from hta_replay.errors import InputError, TraceWarning
from hta_replay.trace.find import find_files
from hta_replay.trace.load import Source, load
from hta_replay.trace.model import ProcessEvents, Trace, events_by_process
from hta_replay.trace.stored import TraceFile

TraceFiles = Mapping[int, Source] | Sequence[Source] | None


class Loaded(NamedTuple):
    trace: Trace  # its events have the columns of `read_details` too
    top_level_keys: dict[str, dict[str, Any]]  # by file
    stored: dict[str, TraceFile]  # how to open each file, which may lie in an archive


def load_ranks(trace_files: TraceFiles, trace_dir: Source) -> Loaded:
    folder = Path(trace_dir).expanduser()
    paths = _paths(trace_files, folder)
    trace = load(paths, step_pattern="")
    stored = {str(file.path): file for file in find_files(paths)}
    details, top_level_keys = read_details(trace, stored)
    more = {name: pd.Series(values, dtype=values.dtype) for name, values in details.items()}
    trace = replace(trace, events=trace.events.assign(**more))
    if isinstance(trace_files, Mapping):
        chosen = _as_given(trace, {r: _inside(folder, Path(f)) for r, f in trace_files.items()})
    else:
        chosen = _latest_of_each_rank(trace)
    return Loaded(_with_ranks(trace, chosen), top_level_keys, stored)


def only(trace: Trace, keep: Flags) -> Trace:
    """The trace with just these events."""
    if keep.all():
        return trace
    sparse_args = trace.sparse_args[keep[trace.sparse_args.index]]
    sparse_args = sparse_args.set_axis(np.cumsum(keep)[sparse_args.index] - 1)
    return replace(trace, events=trace.events[keep].reset_index(drop=True), sparse_args=sparse_args)


def _paths(trace_files: TraceFiles, folder: Path) -> list[Source]:
    if trace_files is None:
        # Folders below are searched only if this one holds no trace itself.
        patterns = [f"{glob.escape(str(folder))}/*{suffix}" for suffix in (".json", ".gz")]
        return [pattern for pattern in patterns if glob.glob(pattern)] or [folder]  # noqa: PTH207
    if isinstance(trace_files, str | os.PathLike):
        trace_files = [trace_files]
    files = trace_files.values() if isinstance(trace_files, Mapping) else trace_files
    return [_inside(folder, Path(file)) for file in files]


def _inside(folder: Path, file: Path) -> Path:
    file = file.expanduser()
    already_joined = file.is_relative_to(folder) and file.exists()
    return file if already_joined else folder / file


def _as_given(trace: Trace, files: Mapping[int, Path]) -> dict[int, ProcessEvents]:
    chosen = {}
    for rank, file in files.items():
        found = [e for e in events_by_process(trace) if file.samefile(e.process.file)]
        found = found if len(found) == 1 else [e for e in found if e.process.rank == rank]
        if len(found) != 1:
            raise InputError(f"{file}: holds several ranks, but no rank {rank}. Pass a list.")
        chosen[int(rank)] = found[0]
    return chosen


def _latest_of_each_rank(trace: Trace) -> dict[int, ProcessEvents]:
    """Of a trace and an overlay or other copy of it, the original has the shorter name."""

    def preference(events: ProcessEvents) -> tuple[bool, int, int]:
        name = Path(events.process.file).name
        return not name.startswith("overlaid_"), int(events.start[:1].sum()), -len(name)

    chosen = {e.process.rank: e for e in sorted(events_by_process(trace), key=preference)}
    for events in events_by_process(trace):
        if (used := chosen[events.process.rank]) is not events:
            warnings.warn(
                f"{events.process.file}: left out, as {used.process.file} is rank "
                f"{used.process.rank} too. Choose with trace_files.",
                TraceWarning,
                stacklevel=2,
            )
    return chosen


def _with_ranks(trace: Trace, chosen: Mapping[int, ProcessEvents]) -> Trace:
    """One run, without the profiler's own spans."""
    ranks = sorted(chosen)
    kept = (trace.events["category"] != "Trace").to_numpy()
    pieces = [chosen[r].rows.start + np.flatnonzero(kept[chosen[r].rows]) for r in ranks]
    rows, sizes = np.concatenate(pieces), [len(piece) for piece in pieces]
    events = trace.events.take(rows).reset_index(drop=True)
    events["process"] = np.repeat(np.arange(len(ranks), dtype=np.int32), sizes)
    events["rank"] = np.repeat(np.array(ranks, dtype=np.int32), sizes)
    place = trace.sparse_args.index.get_indexer(rows)  # type: ignore[arg-type]
    sparse_args = trace.sparse_args.take(place[place >= 0]).set_axis(np.flatnonzero(place >= 0))
    processes = tuple(replace(chosen[r].process, run=0, rank=r) for r in ranks)
    return replace(trace, events=events, sparse_args=sparse_args, processes=processes)
