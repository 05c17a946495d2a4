"""Time and peak memory from 100 MB to 1 GB, on real traces repeated end to end."""

import gzip
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import HTA_REPLAY, ROOT, measure, print_table, shared

CASES = ("tracelens/xdit_sd35", "hta/a100_cuda_graphs")  # mostly Python frames; dense in kernels
SIZES_MB = (100, 300, 1000)
SHIFT = 10**8  # of each copy's times and correlation ids; more than a case's own range
STEP_SHIFT = 10  # more than a case has steps
LOAD = """import sys, time, hta_replay as hr
load = hr.load
began = time.process_time()
trace = load(sys.argv[1])
hr.breakdown(trace)
events = trace.events
print(time.process_time() - began, len(events), events.memory_usage(deep=True).sum())"""


def tile(source: Path, target: Path, megabytes: float, period_us: int = SHIFT) -> None:
    text = gzip.decompress(source.read_bytes())
    first = text.index(b"[", text.index(b'"traceEvents"')) + 1
    last = [found.start() + 1 for found in re.finditer(rb"\}\s*\]", text)][-1]
    pieces = re.split(rb'("ts": ?|"correlation": ?|"ProfilerStep#)(\d+)', text[first:last])
    numbers = [int(number) for number in pieces[2::3]]
    shifts = [{b'"t': period_us, b'"c': SHIFT, b'"P': STEP_SHIFT}[key[:2]] for key in pieces[1::3]]
    with target.open("wb") as out:
        out.write(text[:first])
        copies = 0
        while out.tell() < megabytes * 1e6:
            pieces[2::3] = [
                b"%d" % (n + copies * by) for n, by in zip(numbers, shifts, strict=True)
            ]
            out.write((b"," if copies else b"") + b"".join(pieces))
            copies += 1
        out.write(text[last:])


def rows(case: str, path: Path) -> Iterator[list[str]]:
    for wanted in SIZES_MB:
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(tile, next(shared(f"traces/{case}").glob("*.gz")), path, wanted).result()
        megabytes = path.stat().st_size / 1e6
        loads = [measure([sys.executable, "-c", LOAD, path]).stdout.split() for _ in range(3)]
        load_s, events, frame_bytes = min([float(figure) for figure in load] for load in loads)
        plain = measure([*HTA_REPLAY, "analyze", path, "--no-replay"])
        replayed = measure([*HTA_REPLAY, "analyze", path])
        yield [
            f"`{Path(case).name}`, {megabytes:,.0f} MB",
            f"{events:,.0f}",
            f"{frame_bytes / events:.0f}",
            f"{load_s:.2f} s, {megabytes / load_s:.0f} MB/s",
            f"{plain.cpu_s:.1f} s, {plain.peak_mb:.0f} MB",
            f"{replayed.cpu_s:.1f} s, {replayed.peak_mb:.0f} MB",
        ]


def main() -> None:
    measure([*HTA_REPLAY, "analyze", ROOT / "sample_traces/synthetic_ddp"])  # fills numba's cache
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            [
                "trace",
                "events",
                "bytes an event",
                "load and breakdown",
                "`--no-replay`",
                "with replay",
            ],
            (row for case in CASES for row in rows(case, Path(scratch) / "trace.json")),
        )


if __name__ == "__main__":
    main()
