"""CPU time and memory to write and read flow files: python -m benchmarks.flow_files"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import measure, print_table

RANKS = 256
CASES = ((250_000, 1), (1_000_000, 1), (50_000, 255))  # flows, and parents of each


def ring_steps(flows: int, parents: int):
    """Each flow waits for so many flows of the step before."""
    import numpy as np
    import pandas as pd

    from hta_replay.flows.records import FlowRecords, Listed

    ids = np.arange(flows)
    step, rank = np.divmod(ids, RANKS)
    table = pd.DataFrame({"flow_id": ids, "src": rank, "dst": (rank + 1) % RANKS})
    table = table.assign(size_bytes=1 << 20, layer=step // 100, relative_delay_ns=ids % 5000)
    table = table.assign(
        duration_ns=0, kind="flow", conn_type="RING", name="ncclDevKernel_AllReduce"
    )
    waited = (ids - RANKS - rank)[RANKS:, None] + (
        rank[RANKS:, None] - 1 - np.arange(parents)
    ) % RANKS
    listed = Listed(np.repeat(ids[RANKS:], parents), waited.ravel())
    return FlowRecords(table, listed, listed)


def run_step(step: str, path: str, flows: str, parents: str) -> None:
    """In a process of its own; prints the CPU seconds without start-up."""
    from hta_replay.flows.files import read_flows, write_flows

    records = ring_steps(int(flows), int(parents)) if step == "write" else None
    began = time.process_time()
    if records:
        write_flows(records, path)
    else:
        assert len(read_flows(path).table) == int(flows)
    print(time.process_time() - began)


def figures(flows: int, parents: int, path: Path) -> list[str]:
    row = []
    for step in "write", "read":
        run = measure([sys.executable, "-m", "benchmarks.flow_files", step, path, flows, parents])
        row += [f"{float(run.stdout):.1f}", f"{run.peak_mb:,.0f}"]
    return [f"{flows:,}", str(parents), path.suffix, f"{path.stat().st_size / 1e6:,.1f}", *row]


def main() -> None:
    header = "flows, parents each, format, file MB, write s, peak MB, read s, peak MB".split(", ")  # noqa: SIM905
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"flows.{suffix}") for suffix in ("txt", "csv", "parquet")]
        print_table(header, (figures(*case, path) for case in CASES for path in paths))


if __name__ == "__main__":
    run_step(*sys.argv[1:]) if sys.argv[1:] else main()
