"""How long each training step took."""

import numpy as np
import pandas as pd

from hta_replay.trace.links import step_marks
from hta_replay.trace.model import Trace, events_by_process


def iteration_times(trace: Trace) -> pd.DataFrame:
    """A row for each `ProfilerStep#N` on the host: `run`, `rank`, `step` and `duration_us`.

    Empty if the job never called the profiler's `step()`.
    """
    rows = [events.rows.start + step_marks(events) for events in events_by_process(trace)]
    marks = trace.events.take(np.concatenate(rows))
    runs = np.array([process.run for process in trace.processes])
    numbers = marks["name"].astype("str").str.replace(r".*#", "", regex=True)
    steps = pd.DataFrame(
        {
            "run": runs[marks["process"]],
            "rank": marks["rank"].to_numpy(dtype=np.int64),
            "step": numbers.to_numpy().astype(np.int64),
            "duration_us": marks["dur_ns"].to_numpy() / 1000,
        }
    )
    return steps.sort_values(["run", "rank", "step"], ignore_index=True)
