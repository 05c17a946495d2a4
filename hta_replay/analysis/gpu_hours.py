"""GPU hours as a table."""

import pandas as pd

from hta_replay.analysis.breakdown import US_PER_HOUR, breakdown
from hta_replay.analysis.steps import rank_keys
from hta_replay.errors import InputError
from hta_replay.trace.model import Trace


def gpu_hours_by_rank(trace: Trace, *, by_step: bool = False) -> pd.DataFrame:
    """A row for each rank: `gpu_hours`, of which `busy_hours` and `idle_hours`.

    They are its `span_us` times the `gpus` that it stands for, which is 1 except after a replay at
    another world size. Without `by_step`, the rows add up to `gpu_hours(trace)`.
    """
    keys = rank_keys(trace, by_step)
    times = breakdown(trace, by_step=True) if by_step else breakdown(trace)
    if not times["device_events"].any():
        raise InputError(
            f"The trace has no device events{' in its steps' * by_step}, and so no GPU hours. "
            "Record with ProfilerActivity.CUDA."
        )
    weights = [(process.run, process.rank, process.stands_for) for process in trace.processes]
    times = times.merge(pd.DataFrame(weights, columns=["run", "rank", "gpus"]), how="left")
    weight = times["gpus"] * (times["basis"] == "device") / US_PER_HOUR
    return times[[*keys, "gpus"]].assign(
        gpu_hours=times["span_us"] * weight,
        busy_hours=times["busy_us"] * weight,
        idle_hours=times["idle_us"] * weight,
        span_us=times["span_us"].where(times["basis"] == "device"),
    )
