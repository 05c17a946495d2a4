"""`load`: paths in, `Trace` out."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from hta_replay.errors import InputError, TraceWarning
from hta_replay.trace.defaults import MAX_DURATION_US, ParserName
from hta_replay.trace.find import find_files
from hta_replay.trace.frame import Part, build_frames
from hta_replay.trace.kinds import kernel_patterns
from hta_replay.trace.model import Process, Trace, events_by_process
from hta_replay.trace.notices import file_notices, rank_notices, timeline_notices
from hta_replay.trace.pool import read_files
from hta_replay.trace.read import PARSERS, CleanFile, ReadOptions, SkippedFile
from hta_replay.trace.runs import Claim, assign_runs
from hta_replay.trace.values import SATURATED_NS

Source = str | os.PathLike[str]


def load(
    paths: Source | Iterable[Source],
    *,
    parser: ParserName = "batched",
    max_duration_us: float = MAX_DURATION_US,
    args: Iterable[str] = (),
    kernel_kinds: Mapping[str, str] | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Trace:
    """Read Kineto traces from files, folders or globs, plain or compressed.

    Events that last longer than `max_duration_us`, or whose times can't be true, are dropped.
    `args` names event arguments to keep as columns. `kernel_kinds` maps patterns in kernel names
    to "compute", "communication", "fused" or "memory", ahead of the built-in table. `workers`
    defaults to one process a core when there is enough to read.

    Raises `InputError` for what can't be read, and issues a `TraceWarning` for each entry of the
    result's `warnings`.
    """
    if parser not in PARSERS:
        raise InputError(f"Unknown parser {parser!r}. Choose one of {', '.join(PARSERS)}.")
    if not max_duration_us > 0:
        raise InputError(f"The longest duration must be above 0 us, not {max_duration_us}.")
    patterns = kernel_patterns(kernel_kinds or {})
    extra_args = (args,) if isinstance(args, str) else tuple(dict.fromkeys(args))
    options = ReadOptions(parser, round(min(max_duration_us * 1000, SATURATED_NS)), extra_args)

    found = find_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    results = read_files(found, options, workers, progress)
    files = [result for result in results if isinstance(result, CleanFile)]
    skipped = [result for result in results if isinstance(result, SkippedFile)]
    if not files:
        raise InputError(f"{skipped[0].path}: {skipped[0].reason}, and no other trace was found.")

    processes, parts = _split_into_processes(files)
    events, sparse_args = build_frames(parts, patterns, extra_args)
    trace = Trace(events, (), processes, sparse_args)
    notices = [f"{file.path}: skipped, as it {file.reason}" for file in skipped]
    notices += [f"{f.path}: {text}" for f in files for text in file_notices(f, max_duration_us)]
    notices += rank_notices(processes)
    for own in events_by_process(trace):
        where = f"{own.process.file}: rank {own.process.rank}"
        notices += [f"{where}: {text}" for text in timeline_notices(own)]
    trace = replace(trace, warnings=tuple(_valid_text(f"{notice}.") for notice in notices))
    for notice in trace.warnings:
        warnings.warn(notice, TraceWarning, stacklevel=2)
    return trace


def _valid_text(text: str) -> str:
    """Spell out the bytes of a file's name that are not UTF-8, which no table can hold."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _split_into_processes(files: Sequence[CleanFile]) -> tuple[tuple[Process, ...], list[Part]]:
    """Each rank of each file with its rows, in order of run and rank."""
    pieces, claims = [], []
    for file in files:
        starts = file.columns.arrays["start_ns"]
        for share, stop in zip(file.shares, accumulate(s.events for s in file.shares), strict=True):
            rows = slice(stop - share.events, stop)
            named_once = share.rank is None or (
                len(file.shares) == 1 and file.metadata.rank is not None
            )
            rank = file.metadata.rank if named_once else share.rank
            first_ns = int(starts[min(rows.start, len(starts) - 1)])
            pieces.append((file, share, rows))
            claims.append(Claim(rank, file.metadata.world_size, file.path.parent, first_ns))
    pairs = []
    for (file, share, rows), claim, (run, rank) in zip(
        pieces, claims, assign_runs(claims), strict=True
    ):
        repaired = file.damage.repaired if share is file.shares[0] else 0
        known = claim.rank is not None
        name = _valid_text(str(file.path))
        process = Process(run, rank, known, name, share.dropped, repaired, file.metadata)
        pairs.append((process, Part(file.columns, rows, rank)))
    pairs.sort(key=lambda pair: (pair[0].run, pair[0].rank))
    return tuple(process for process, _ in pairs), [part for _, part in pairs]
