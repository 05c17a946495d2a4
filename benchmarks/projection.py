"""Project one rank's trace of 40,000 events to large world sizes, as a whole command."""

import json
from collections.abc import Iterator

from benchmarks.harness import HTA_REPLAY, measure, print_table, shared

FABRICS = ("dgx-a100", "dgx-a100:topology=fat-tree,oversubscription=2")
WORLD_SIZES = (1_024, 16_384)


def rows() -> Iterator[list[str]]:
    command = [*HTA_REPLAY, "replay", shared("traces/hta/nccl_metadata"), "--json"]
    measure([*command, "--world-size", 16])  # compiles, if need be
    for fabric in FABRICS:
        for world_size in WORLD_SIZES:
            run = measure([*command, "--world-size", world_size, "--fabric", fabric])
            assert json.loads(run.stdout)["world_size"] == world_size
            yield [f"`{fabric}`", f"{world_size:,}", f"{run.cpu_s:.1f} s", f"{run.peak_mb:.0f} MB"]


if __name__ == "__main__":
    print_table(["fabric", "GPUs", "CPU time", "peak memory"], rows())
