"""Read many files, in worker processes when that pays, with a progress bar when it takes long."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from hta_replay.trace.read import CleanFile, ReadOptions, SkippedFile, read_file
from hta_replay.trace.stored import TraceFile

# Starting workers takes about as long as reading this much JSON.
_WORTH_WORKERS_BYTES = 120 << 20
_USUAL_COMPRESSION = 15
_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


def read_files(
    files: Sequence[TraceFile], options: ReadOptions, workers: int | None, progress: bool
) -> list[CleanFile | SkippedFile]:
    sizes = [file.size or 0 for file in files]
    workers = min(len(files), workers or _useful_workers(files, sizes))
    if any(file.named and file.size is None for file in files):
        workers = 1  # a pipe is open in this process only
    results = []
    with ExitStack() as stack:
        bar = _ProgressBar(sum(sizes), stack, progress)
        if workers > 1:
            # loky, unlike multiprocessing, neither forks nor runs the user's script again.
            from loky import ProcessPoolExecutor

            pool = ProcessPoolExecutor(workers)
            stack.callback(pool.shutdown, kill_workers=True)
            reads = pool.map(partial(read_file, options=options), files)
        else:
            reads = (read_file(file, options, bar.show) for file in files)
        for size, result in zip(sizes, reads, strict=True):
            results.append(result)
            bar.finished_bytes += size
            bar.show(0)
    return results


def _useful_workers(files: Sequence[TraceFile], sizes: Sequence[int]) -> int:
    json_bytes = sum(
        size * (1 if file.path.suffix == ".json" else _USUAL_COMPRESSION)
        for file, size in zip(files, sizes, strict=True)
    )
    if len(files) == 1 or json_bytes < _WORTH_WORKERS_BYTES:
        return 1
    from loky import cpu_count

    return int(cpu_count())


class _ProgressBar:
    """Appears on standard error, and only once the work has proved long."""

    def __init__(self, total_bytes: int, stack: ExitStack, enabled: bool) -> None:
        self.finished_bytes = 0
        self._total_bytes = total_bytes
        self._stack = stack
        self._due = time.monotonic() + _QUIET_SECONDS if enabled else float("inf")
        self._update: partial[None] | None = None

    def show(self, bytes_into_file: int) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REDRAW_SECONDS
        self._update = self._update or self._start()
        self._update(completed=self.finished_bytes + bytes_into_file)

    def _start(self) -> partial[None]:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        watched = console.is_terminal or console.is_jupyter
        bar = Progress(console=console, transient=True, auto_refresh=False, disable=not watched)
        if watched:
            self._stack.enter_context(bar)
        return partial(bar.update, bar.add_task("Loading", total=self._total_bytes), refresh=True)
