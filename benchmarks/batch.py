"""The speed, scaling and memory of `batch`, and from them the cost of a large fleet's month.

    python -m benchmarks.batch [--traces 10000] [--price 0.05] [--dask]

The small traces are copies of the synthetic sample, in jobs of four ranks. Needs two cores.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from benchmarks.harness import ROOT, SHARED, print_table

TRACES_A_MONTH, HOURS_A_MONTH = 89e6, 30 * 24
# `ru_maxrss` of a child would count its workers too.
DRIVER = """
import atexit, resource, sys
from hta_replay.cli import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr))
main()
"""


class Result(NamedTuple):
    traces: int
    wall_s: float
    cpu_s: float
    driver_mb: float

    @property
    def rate(self) -> float:
        return self.traces / self.wall_s


def start(cores: Sequence[int], *command: object, **more) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        **more,
    )


def at_once(*runs: tuple[Sequence[int], Path, Path, Sequence[object]]) -> Result:
    """Each run is its cores, source, output and flags."""
    began, before = time.perf_counter(), os.times()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    drivers = [
        start(
            cores, "-c", DRIVER, "batch", source, "-o", out, "--json", "--strict", *flags, **pipes
        )
        for cores, source, out, flags in runs
    ]
    traces, peak_kb = 0, 0
    for driver in drivers:
        text, log = driver.communicate()
        if driver.returncode:
            raise SystemExit(log)
        traces += sum(json.loads(text)[key] for key in ("analyzed", "skipped"))
        peak_kb = max(peak_kb, int(log.split()[-1]))
    cpu_s = sum(os.times()[2:4]) - sum(before[2:4])
    return Result(traces, time.perf_counter() - began, cpu_s, peak_kb * 1024 / 1e6)


@contextmanager
def cluster(cores: Sequence[int], folder: Path) -> Iterator[str]:
    from distributed import Client

    about = folder / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", about]
    worker = ["worker", "--nthreads", 1, "--no-nanny", "--local-directory", folder]
    with ExitStack() as stack:
        for role in ["scheduler", "--port", 0], worker, worker:
            process = start(cores, "-m", "dask", *role, *common, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        with Client(scheduler_file=str(about)) as client:
            client.wait_for_workers(2)
            address = client.scheduler.address
        yield address


def print_costs(runs: dict[str, tuple[Result, Path]], efficiency: float, price: float) -> None:
    rows = []
    for name, (result, out) in runs.items():
        events = pq.read_table(out / "traces", columns=["events"])["events"].to_numpy().mean()
        stored = sum(path.stat().st_size for path in out.rglob("*.parquet")) / result.traces
        hours = TRACES_A_MONTH / (result.rate * efficiency) / 3600
        figures = (
            f"{events:,.0f}",
            f"{result.rate:,.1f}",
            f"{hours:,.0f}",
            f"{hours / HOURS_A_MONTH:,.1f}",
            f"{hours / 24:,.0f}",
            f"${hours * price:,.0f}",
            f"{stored * TRACES_A_MONTH / 1e9:,.0f} GB" if name != "small" else "-",  # copies
        )
        rows.append((name, *figures))
    print(f"89 million traces a month, at {efficiency:.0%} efficiency and ${price} a core-hour:\n")
    header = ("traces", "events each", "a second a core", "core-hours", "cores to keep up")
    print_table((*header, "cores to redo it in a day", "cost", "dataset"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=int, default=10_000)
    parser.add_argument("--price", type=float, default=0.05, help="dollars a core-hour")
    parser.add_argument("--dask", action="store_true", help="also on a cluster of two workers")
    parser.add_argument("--no-real", action="store_true", help="without the real traces")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[-2:]
    one, two = ["--workers", 1], ["--workers", 2]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = folder / "in"
        for job in range(args.traces // 4):
            shutil.copytree(ROOT / "sample_traces/synthetic_ddp", source / f"{job % 2}/{job}")
        single = at_once((cores[:1], source, folder / "single", one))
        rerun = at_once((cores[:1], source, folder / "single", one))
        apart = at_once(*(([cores[n]], source / f"{n}", folder / f"half{n}", one) for n in (0, 1)))
        together = {"two workers": at_once((cores, source, folder / "both", two))}
        if args.dask:
            with cluster(cores, folder) as address:
                run = cores, source, folder / "dask", ["--scheduler", address]
                together["two Dask workers"] = at_once(run)
        rows = [
            ("one worker and the driver, on one core", single, f"{single.rate:.0f}/s (50 or more)"),
            ("a rerun with nothing to do", rerun, f"{rerun.wall_s:.1f} s (5 or less)"),
            ("two independent runs, a half each", apart, ""),
            *(
                (label, result, f"{result.rate / apart.rate:.0%} of that (85% or more)")
                for label, result in together.items()
            ),
        ]
        print_table(
            (
                f"{single.traces:,} traces",
                "wall s",
                "CPU s",
                "a second",
                "driver MB",
                "result (target)",
            ),
            [
                (
                    label,
                    f"{r.wall_s:.1f}",
                    f"{r.cpu_s:.1f}",
                    f"{r.rate:,.0f}",
                    f"{r.driver_mb:.0f}",
                    note,
                )
                for label, r, note in rows
            ],
        )
        runs = {"small": (single, folder / "single")}
        if not args.no_real and (SHARED / "traces").is_dir():
            real = folder / "real"
            runs["real"] = at_once((cores[:1], SHARED / "traces", real, one)), real
        efficiency = min(1, *(result.rate / apart.rate for result in together.values()))
        print_costs(runs, efficiency, args.price)


if __name__ == "__main__":
    main()
