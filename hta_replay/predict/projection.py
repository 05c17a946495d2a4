"""A trace for another world size: its ranks stand for all of that job's."""

from collections import Counter
from dataclasses import replace

import numpy as np

from hta_replay.arrays import Flags
from hta_replay.trace.model import Trace


def projected(trace: Trace, present: Flags, world_size: int) -> Trace:
    """`present` is by process. The others are replicas that the job no longer has."""
    kept = [process for process, here in zip(trace.processes, present, strict=True) if here]
    in_run = Counter(process.run for process in kept)
    processes = tuple(
        replace(process, stands_for=world_size / in_run[process.run], projected_to=world_size)
        for process in kept
    )
    if present.all():
        return replace(trace, processes=processes)
    process = trace.events["process"].to_numpy()
    stays = present[process]
    number = (np.cumsum(present) - 1).astype(process.dtype)
    events = trace.events[stays].reset_index(drop=True).assign(process=number[process[stays]])
    sparse_args = trace.sparse_args[stays[trace.sparse_args.index]]
    sparse_args = sparse_args.set_axis((np.cumsum(stays) - 1)[sparse_args.index])
    return replace(trace, events=events, processes=processes, sparse_args=sparse_args)
