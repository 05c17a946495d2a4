"""Damage to generated traces."""

import gzip
import json


def lose_kernels(folder, lost):
    """Give NCCL kernels CUPTI's overflowed duration. `lost` maps ranks to places in their order."""
    for rank, places in lost.items():
        path = folder / f"rank{rank}.json.gz"
        content = json.loads(gzip.decompress(path.read_bytes()))
        kernels = [e for e in content["traceEvents"] if e["name"].startswith("ncclDevKernel")]
        for place in places:
            sorted(kernels, key=lambda event: event["ts"])[place]["dur"] = 9223372036854775
        path.write_bytes(gzip.compress(json.dumps(content).encode(), compresslevel=1))
