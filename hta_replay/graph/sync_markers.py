"""What a trace's `cuda_sync` events say was waited for. Most traces have none."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.graph.lanes import Lanes, lane_of_stream
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import call_with, last_in_group
from hta_replay.trace.model import ProcessEvents


class Markers(NamedTuple):
    call: Ints  # the row of the API call that waits, or that makes a stream wait
    own_lane: Ints  # the lane of the stream that the marker is on, or -1
    awaited: Ints  # the last item before the recorded event, or -1


def read_markers(events: ProcessEvents, lanes: Lanes, name: str) -> Markers:
    rows = events.named(lambda found: found == name, Kind.DEVICE_SYNC)
    call = call_with(events, events.correlation[rows])
    rows, call = rows[call >= 0], call[call >= 0]
    args = events.sparse_args[["wait_on_stream", "wait_on_record"]].reindex(rows, fill_value=-1)
    stream, correlation = args.to_numpy().T
    record = call_with(events, correlation)
    lane = lane_of_stream(events, lanes, events.pid[rows], stream)
    awaited = last_in_group(lanes.lane, lanes.issued, lane, events.start[record])
    own_lane = lane_of_stream(events, lanes, events.pid[rows], events.stream[rows])
    return Markers(call, own_lane, np.where(record >= 0, awaited, -1))
