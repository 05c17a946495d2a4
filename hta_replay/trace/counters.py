"""CUPTI's hardware counters, which come as the arguments of events that stand in for kernels."""

import msgspec
import pandas as pd

from hta_replay.trace.model import ProcessEvents


def counter_values(events: ProcessEvents) -> pd.DataFrame:
    """A column for each counter, indexed by the row of each `cuda_profiler_range` event.

    Those events are in order of launch, but their times are an even split of the recording.
    """
    texts = events.sparse_args["counters"]
    texts = texts[texts != ""]
    values = msgspec.json.decode(f"[{','.join(texts.tolist())}]")
    return pd.DataFrame(values, index=texts.index)
