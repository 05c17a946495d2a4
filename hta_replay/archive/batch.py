"""`batch`: analyze an archive of traces into a Parquet dataset."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hta_replay.archive.defaults import TIMEOUT_S, TOP_KERNELS
from hta_replay.archive.dispatch import Dispatcher
from hta_replay.archive.jobs import group_into_jobs
from hta_replay.archive.journal import open_for_writing
from hta_replay.archive.pools import open_pool
from hta_replay.archive.run import Run
from hta_replay.archive.settings import Settings
from hta_replay.archive.shelf import Shelf
from hta_replay.archive.sources import Sources
from hta_replay.errors import InputError
from hta_replay.trace.defaults import MAX_DURATION_US
from hta_replay.trace.kinds import kernel_patterns, name_pattern
from hta_replay.trace.stored import valid_text

Source = str | os.PathLike[str]

_COUNTS = (
    "analyzed",
    "failed",
    "skipped",
    "failed_earlier",
    "removed",
    "replayed",
    "replays_failed",
)


def batch(
    source: Source | Iterable[Source],
    out: Source,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    replay: bool = False,
    events: bool = False,
    retry_failed: bool = False,
    prune: bool = False,
    timeout_s: float = TIMEOUT_S,
    memory_gb: float | None = None,
    top_kernels: int = TOP_KERNELS,
    job_pattern: str | None = None,
    max_duration_us: float = MAX_DURATION_US,
    kernel_kinds: Mapping[str, str] | None = None,
    step_pattern: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Bring the dataset `out` up to date with `source`, and return what `batch --json` prints.

    A source is a folder tree, a glob, a file that lists paths, a tar or zip, or a URL. A trace that
    fails gets a row with the cause; `InputError` is for a source, an output or a scheduler that
    can't be used. docs/batch.md describes the options.
    """
    began = time.monotonic()
    _check(
        workers=workers, timeout_s=timeout_s, memory_gb=memory_gb, max_duration_us=max_duration_us
    )
    if workers and scheduler:
        raise InputError("A scheduler's cluster has its own workers. Leave their number out.")
    if top_kernels < 0:
        raise InputError(f"top_kernels must be 0 or more, not {top_kernels}.")
    kinds = dict(kernel_kinds or {})
    kernel_patterns(kinds)
    for pattern in job_pattern, step_pattern:
        name_pattern(pattern or "")
    settings = Settings(
        float(max_duration_us), kinds, step_pattern, job_pattern, top_kernels, events
    )
    given = [source] if isinstance(source, str | os.PathLike) else source
    sources = Sources([os.fspath(each) for each in given])
    sources.check_not_empty()

    with open_pool(workers, scheduler) as pool, open_for_writing(out) as journal:
        dispatcher = Dispatcher(pool, timeout_s, memory_gb and memory_gb * 1e9)
        run = Run(sources, settings, dispatcher, retry_failed, progress)
        with journal.location.faults():
            traces = Shelf(journal, ["traces", "steps", "collectives", "kernels"], ["events"])
            replays = Shelf(journal, ["replays", "findings"])
        run.analyze(traces, prune)
        faults, closed_archives = sources.faults, sources.closed_archives
        group_into_jobs(traces)
        run.update_replays(traces, replays, replay)
    return {
        "schema": 1,
        **{name: run.counts[name] for name in _COUNTS},
        "unlistable": len(faults),
        "failures": run.failures,
        "output": valid_text(journal.location.label),
        "seconds": round(time.monotonic() - began, 3),
        "warnings": [*map(valid_text, faults), *_notices(run.counts, closed_archives)],
    }


def _check(**positive: float | None) -> None:
    for name, value in positive.items():
        if value is not None and not value > 0:
            raise InputError(f"{name} must be above 0, not {value}.")


def _notices(counts: Counter[str], closed_archives: int) -> Iterator[str]:
    notices = {
        "Tar and zip files inside the source were not opened ({:,}). Name them, or match them "
        "with a glob.": closed_archives,
        "Files that were listed or linked more than once count once ({:,} repeats).": (
            counts["repeated"]
        ),
        "The dataset keeps rows of traces that this run did not list ({:,}). --prune removes "
        "them, in a run that can list all of its source.": counts["unlisted"],
        "Jobs with traces that this run did not list were not replayed ({:,}).": (
            counts["incomplete"]
        ),
    }
    return (text.format(count) for text, count in notices.items() if count)
