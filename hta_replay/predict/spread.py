"""The range around a predicted step time, from the spread between steps and the fit's doubt."""

from collections.abc import Sequence

import numpy as np

from hta_replay.arrays import Flags, Floats
from hta_replay.predict.planning import Times, run_scenario
from hta_replay.predict.replay import Replayed
from hta_replay.predict.scenario import Scenario
from hta_replay.predict.step_times import has_steps, steps_ns
from hta_replay.trace.passes import step_phases

_QUANTILES = (0.1, 0.9)


def step_range_us(replays: Sequence[Replayed]) -> tuple[float, float]:
    """The short steps with transfers at their quickest, and the long steps with the slowest."""
    stepped = [replay for replay in replays if has_steps(replay[0].job)]
    usual = _of_the_usual_phase(stepped) if stepped else slice(None)
    ends = []
    for sign, quantile in zip((-1, 1), _QUANTILES, strict=True):
        lengths = np.concatenate([_steps_ns(*replay, sign) for replay in stepped or replays])
        lengths = lengths[usual]
        ends.append(float(np.quantile(lengths, quantile) if stepped else lengths.max()) / 1000)
    return min(ends), max(ends)


def _of_the_usual_phase(replays: Sequence[Replayed]) -> Flags:
    """By step. That a server's prefill is longer than its decode is no doubt about either."""
    phase = np.concatenate(
        [
            step_phases(scenario.job.run.processes[place])
            for scenario, _ in replays
            for place in np.flatnonzero(scenario.present).tolist()
        ]
    )
    return np.asarray(phase == np.bincount(phase, minlength=1).argmax())


def _steps_ns(scenario: Scenario, times: Times, sign: int) -> Floats:
    transfers = scenario.transfers
    if transfers.doubt_ns.any():
        factor = 1 + sign * transfers.doubt_ns / np.maximum(transfers.total_ns, 1)
        scenario = scenario.with_transfers_scaled(np.maximum(factor, 0))
        times = run_scenario(scenario)
    return np.concatenate(steps_ns(scenario, times))
