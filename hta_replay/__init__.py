"""Where a GPU job's time went, and what a change would save."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hta_replay.errors import InputError, TraceWarning

if TYPE_CHECKING:
    from hta_replay.analysis.breakdown import breakdown, gpu_hours
    from hta_replay.analysis.diff import diff
    from hta_replay.analysis.steps import iteration_times
    from hta_replay.fabric.resolve import open_fabric
    from hta_replay.flows.simulation import simulate
    from hta_replay.flows.sweep import collective_times
    from hta_replay.predict.export.export import export_flows
    from hta_replay.predict.replay import replay
    from hta_replay.report.catalogue import plot
    from hta_replay.report.prediction import sweep
    from hta_replay.report.summary import analyze
    from hta_replay.report.timeline import write_timeline
    from hta_replay.trace.load import load
    from hta_replay.trace.model import Trace

__all__ = [
    "InputError",
    "Trace",
    "TraceWarning",
    "analyze",
    "breakdown",
    "collective_times",
    "diff",
    "export_flows",
    "gpu_hours",
    "iteration_times",
    "load",
    "open_fabric",
    "plot",
    "replay",
    "simulate",
    "sweep",
    "write_timeline",
]

# Imported on first use, so that `--help` and the loader's workers start without pandas or numba.
_HOMES = {
    "Trace": "trace.model",
    "analyze": "report.summary",
    "breakdown": "analysis.breakdown",
    "collective_times": "flows.sweep",
    "diff": "analysis.diff",
    "export_flows": "predict.export.export",
    "gpu_hours": "analysis.breakdown",
    "iteration_times": "analysis.steps",
    "load": "trace.load",
    "plot": "report.catalogue",
    "open_fabric": "fabric.resolve",
    "replay": "predict.replay",
    "simulate": "flows.simulation",
    "sweep": "report.prediction",
    "write_timeline": "report.timeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
