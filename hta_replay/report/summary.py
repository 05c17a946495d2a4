"""The results of `analyze` and `replay` as plain data, which is what `--json` prints."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from hta_replay.analysis.breakdown import breakdown, gpu_hours
from hta_replay.analysis.collectives import collective_totals
from hta_replay.analysis.kernels import kernel_totals
from hta_replay.analysis.steps import iteration_times
from hta_replay.collectives.match import Collectives, match_collectives, matching_notices
from hta_replay.trace.model import Trace, events_by_process

Summary = dict[str, Any]

SCHEMA = 1
_LONGEST_LISTED = 20


def analyze(trace: Trace, *, replay: bool = True) -> Summary:
    """What `hta-replay analyze --json` prints; docs/commands.md describes the keys.

    With `replay=False`, the key "replay" is None and the compiled engine is not loaded.
    """
    runs = match_collectives(trace)
    ranks = _ranks(trace)
    collectives = collective_totals(runs).head(_LONGEST_LISTED)
    return {
        "schema": SCHEMA,
        "gpu_hours": gpu_hours(trace),
        "warnings": list(dict.fromkeys([*trace.warnings, *matching_notices(runs)])),
        "ranks": ranks,
        "kernels": _records(kernel_totals(trace).head(_LONGEST_LISTED)),
        "collectives": _records(collectives.astype({"size_bytes": "Int64"})),
        "replay": _replay_check(trace, runs, _longest_span_us(ranks)) if replay else None,
        "findings": [],
    }


def compare(measured: Trace, predicted: Trace) -> Summary:
    """What `hta-replay replay --json` prints."""
    before, after = _ranks(measured), _ranks(predicted)
    stated = [process.metadata.world_size or 0 for process in measured.processes]
    named = [process.rank + 1 for process in measured.processes if process.rank_known]
    return {
        "schema": SCHEMA,
        "world_size": max(1, *stated, *named),
        "measured_step_us": step_us(before),
        "predicted_step_us": step_us(after),
        "measured_span_us": _longest_span_us(before),
        "predicted_span_us": _longest_span_us(after),
        "ranks": after,
        "assumptions": list(predicted.assumptions),
        "warnings": list(predicted.warnings),
    }


def step_durations_us(ranks: Sequence[Summary]) -> pd.Series:
    return pd.Series([step["duration_us"] for rank in ranks for step in rank["steps"]], dtype=float)


def step_us(ranks: Sequence[Summary]) -> float:
    """The median step over all ranks, or the longest span where there are no steps."""
    steps = step_durations_us(ranks)
    return float(steps.median()) if len(steps) else _longest_span_us(ranks)


def _longest_span_us(ranks: Sequence[Summary]) -> float:
    return float(max(rank["span_us"] for rank in ranks))


def _ranks(trace: Trace) -> list[Summary]:
    by_rank = iteration_times(trace).groupby(["run", "rank"])
    steps = {key: _records(own[["step", "duration_us"]]) for key, own in by_rank}
    return [
        {
            "rank": events.process.rank,
            "file": events.process.file,
            "events": len(events.start),
            "dropped": dict(events.process.dropped),
            "repaired": events.process.repaired,
            **times,
            "steps": steps.get((events.process.run, events.process.rank), []),
        }
        for events, times in zip(events_by_process(trace), _records(breakdown(trace)), strict=True)
    ]


def _replay_check(trace: Trace, runs: Sequence[Collectives], measured_us: float) -> Summary:
    # Imported here, as loading the compiler takes longer than analyzing most traces.
    from hta_replay.predict.replay import replay_runs
    from hta_replay.predict.what_if import WhatIf

    predicted, flows = replay_runs(trace, runs, WhatIf(bandwidth=1, scalings=()))
    predicted_us = float(breakdown(predicted)["span_us"].max())
    return {
        "measured_us": measured_us,
        "predicted_us": predicted_us,
        "error_pct": 100 * (predicted_us - measured_us) / measured_us if measured_us else 0.0,
        "flows": flows,
        "assumptions": list(predicted.assumptions),
    }


def _records(frame: pd.DataFrame) -> list[Summary]:
    """Rows as Python's own types, with None for what is missing."""
    rows: list[Any] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows
