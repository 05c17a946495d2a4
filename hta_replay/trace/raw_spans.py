"""How long a file's events seem to last before the corrupt ones are dropped."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags
from hta_replay.trace.columns import Columns
from hta_replay.trace.compress import ranks_in_file
from hta_replay.trace.kinds import LAST_DEVICE_WORK, kind_of_category, modern_category
from hta_replay.trace.values import MISSING_NS


class RawSpans(NamedTuple):
    """From the earliest time to the latest."""

    whole_ns: int
    device_ns: int  # of each rank's device events, summed


def raw_spans(columns: Columns) -> RawSpans:
    start, duration, track = (columns.arrays[name] for name in ("start_ns", "dur_ns", "track"))
    timed = (start != MISSING_NS) & (duration != MISSING_NS)
    end = start + np.maximum(duration, 0)

    def span_ns(rows: Flags) -> int:
        return int(end[rows].max()) - int(start[rows].min()) if rows.any() else 0

    tracks = columns.vocabularies["track"]
    kinds = [kind_of_category(modern_category(str(each.category))) for each in tracks]
    on_device = timed & (np.array(kinds, dtype=np.int8) <= LAST_DEVICE_WORK)[track]
    ranks, share_of_track, _ = ranks_in_file(tracks, track)
    share = share_of_track[track]
    return RawSpans(
        span_ns(timed), sum(span_ns(on_device & (share == n)) for n in range(len(ranks)))
    )
