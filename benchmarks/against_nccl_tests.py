"""`hta-replay collective` against measured nccl-tests tables, and its speed on large jobs.

`--rows` lists every size instead of the medians.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.harness import HTA_REPLAY, measure, print_table, shared
from hta_replay.flows.sweep import collective_times

LARGE_BYTES = 16_000_000
PRESETS = {"GH200": "gh200", "GB200": "gb200-nvl72", "GB300": "gb300-nvl72", "MI300X": "mi300x"}
LARGE_JOBS = (
    ("all_reduce", "dgx-h100", 1024),
    ("all_reduce", "spectrum-x", 1024),
    ("alltoall", "spectrum-x", 1024),
    ("alltoall", "mi300x", 1024),
    ("all_reduce", "dgx-h100", 16384),
)


def fabric_spec(machine) -> str:
    """From a row of the index, which describes the hardware."""
    gpu = machine.gpu.split("-")[0]
    options = [f"gpus_per_node={machine.gpus_per_node}"]
    if machine.nic_gbit > 0:
        named = (kind for kind in ("roce", "efa", "slingshot") if kind in machine.network.lower())
        options += [f"nics={machine.nics_per_node}", f"nic_gbit={machine.nic_gbit:g}"]
        options.append(f"network={next(named, 'ib')}")
    return f"{PRESETS.get(gpu, f'dgx-{gpu.lower()}')}:{','.join(options)}"


def compare(folder: Path) -> pd.DataFrame:
    tables = []
    for machine in pd.read_csv(folder / "index.csv").itertuples():
        measured = pd.read_csv(folder / machine.file)
        gpus = machine.nodes * machine.gpus_per_node
        sizes = measured["size_bytes"].tolist()
        table = collective_times(machine.collective, fabric_spec(machine), gpus, sizes)
        tables.append(table.assign(table=Path(machine.file).stem, measured_us=measured["time_us"]))
    rows = pd.concat(tables, ignore_index=True)
    return rows.assign(error=rows["time_us"] / rows["measured_us"] - 1)


def medians(rows: pd.DataFrame) -> Iterator[list[str]]:
    for name, table in [*rows.groupby("table"), ("all rows", rows)]:
        error, large = table["error"].abs(), table["size_bytes"] >= LARGE_BYTES
        figures = error[large].median(), error[large].max(), error[~large].median()
        figures += (error[~large].max(),)
        yield [name, *("-" if pd.isna(figure) else f"{figure:.1%}" for figure in figures)]


def speeds() -> Iterator[list[str]]:
    measure([*HTA_REPLAY, "collective", "all_reduce", "--fabric", "dgx-h100", "--gpus", 16])
    for operation, fabric, gpus in LARGE_JOBS:
        run = measure([*HTA_REPLAY, "collective", operation, "--fabric", fabric, "--gpus", gpus])
        yield [operation, fabric, f"{gpus:,}", f"{run.cpu_s:.1f} s", f"{run.peak_mb:,.0f} MB"]


def main() -> None:
    rows = compare(shared("nccl-tests"))
    if "--rows" in sys.argv:
        shown = ["table", "size_bytes", "algorithm", "protocol", "time_us", "measured_us", "error"]
        print(rows[shown].round(2).to_string(index=False))
        return
    print_table(["table", "median from 16 MB", "worst", "median below", "worst"], medians(rows))
    print_table(["collective", "fabric", "GPUs", "CPU time", "peak memory"], speeds())


if __name__ == "__main__":
    main()
