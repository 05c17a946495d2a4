"""Small jobs for the drop-in's tests. Times count from `T0`, which HTA shifts to 0."""

import gzip
import json

from hta_replay.compat import TraceAnalysis
from tests.builders import call, kernel, launch, memcpy, operator, step, write_trace

T0 = 1000
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
RATE = "memory bandwidth (GB/s)"


def at(shift, events):
    return [event | {"ts": event["ts"] + shift} for event in events]


def one_step(number, late=0):
    """200 us. Stream 7: gemm 20-60, relu 62-72, a copy 130-140. Stream 20: NCCL 50-100."""
    first = 10 * number
    return [
        step(number, 0, 200),
        operator("aten::linear", 2, 28),
        operator("aten::addmm", 4, 12),
        launch(6, 4, first + 1),
        operator("aten::relu", 18, 10),
        launch(21, 5, first + 2),
        launch(40 + late, 3, first + 3),
        call("cudaMemcpyAsync", 120, 6, first + 4),
        kernel("gemm", 20, 40, correlation=first + 1),
        kernel("relu", 62, 10, correlation=first + 2),
        kernel(NCCL, 50 + late, 50 - late, stream=20, correlation=first + 3),
        memcpy(130, 10, correlation=first + 4, bytes=4000, **{RATE: 0.4}),
    ]


def steps(count, late=0):
    return [event for n in range(count) for event in at(200 * n, one_step(n + 1, late))]


def analysis(folder, *ranks, **options):
    for rank, events in enumerate(ranks):
        write_trace(folder / f"rank{rank}.json", at(T0, events), rank=rank, world_size=len(ranks))
    return TraceAnalysis(trace_dir=str(folder), **options)


def rows(table):
    return table.to_numpy().tolist()


def written(path):
    with gzip.open(path) as file:
        return json.load(file)["traceEvents"]
