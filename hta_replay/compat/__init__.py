"""The API of Holistic Trace Analysis (HTA) on hta-replay's loader. See docs/from-hta.md."""

from hta_replay.compat.analysis import TimeSeriesTypes, TraceAnalysis
from hta_replay.compat.diff import DeviceType, LabeledTrace, TraceDiff
from hta_replay.compat.path import CPGraph
from hta_replay.compat.path_edges import CPEdgeType
from hta_replay.compat.trace import Trace

__all__ = [
    "CPEdgeType",
    "CPGraph",
    "DeviceType",
    "LabeledTrace",
    "TimeSeriesTypes",
    "Trace",
    "TraceAnalysis",
    "TraceDiff",
]
