"""How long each collective's transfer takes under a what-if, before it has to share a port.

A measured transfer has three parts. Latency and wire time are the fit's, and follow the model.
The excess over the fit is a stall, or a wait for a rank that was not loaded: it shrinks with the
wire time, but a slower network doesn't make it longer.
"""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.collectives.match import Collectives
from hta_replay.predict.network.calibration import Calibration
from hta_replay.predict.network.exchanges import slack_ns
from hta_replay.predict.network.fit import LATENCY_BOUND_BYTES
from hta_replay.predict.network.placed import own_all_reduces
from hta_replay.predict.network.prices import LOCAL, NETWORK
from hta_replay.predict.network.target import Target
from hta_replay.predict.network.unbacked import unbacked_collectives
from hta_replay.predict.network.unpriced import unpriced_ratios

# Where ranks are missing, a fitted latency above this many times the model's is waiting.
_MOST_LATENCY_FACTOR = 2
_LEAST_DOUBT = 0.02
UNFITTED_DOUBT = 0.2  # the model's own error, on links that the trace says nothing of


class Transfers(NamedTuple):
    """By collective."""

    lead_ns: Floats  # latency, in which it holds no port
    total_ns: Floats
    ratio: Floats  # to the measured time; exactly 1 where nothing changes
    scope: Ints
    unfitted: Flags  # it now crosses links of a scope that the trace has no fit for
    doubt_ns: Floats
    replaced: Flags  # an engine's own kernel, which leaves NVLink and so gives way to NCCL's


def predict_transfers(
    run: Collectives, calibration: Calibration, target: Target, modelled: bool
) -> Transfers:
    measured, known = calibration.service.alone_ns, calibration.prices.known
    slack = slack_ns(run, calibration.prices, measured)
    latency, wire = _fitted_parts(run, calibration, measured - slack, modelled)
    new_latency, new_wire = (
        _new_latency(calibration, target, latency),
        _new_wire(calibration, target, wire),
    )
    scope = np.where(target.prices.wire_ns[NETWORK] > 0, NETWORK, LOCAL)
    replaced = known & (scope == NETWORK) & (calibration.prices.scope == LOCAL)
    if replaced.any():
        replaced &= own_all_reduces(run)
        new_latency = np.where(replaced, target.prices.latency_ns, new_latency)
    with np.errstate(invalid="ignore", divide="ignore"):
        change = np.nan_to_num((new_latency + new_wire) / (latency + wire), nan=1)
        excess = 0 if modelled else np.maximum(measured - slack - latency - wire, 0)
        large = calibration.prices.size_bytes >= LATENCY_BOUND_BYTES
        shrinks = np.fmin(np.where(large, new_wire / wire, change), 1)
        total = new_latency + new_wire + excess * shrinks
        total += np.clip(measured - total, 0, slack)
        same = np.isclose(change, 1, rtol=1e-9) & (not modelled)
        ratio = np.where(same | (measured == 0), 1, total / measured)
    ratio = np.where(known, ratio, unpriced_ratios(run, calibration, target, change))
    total = np.where(known & (measured == 0) & ~same, total, measured * ratio)

    unfitted = known & np.isnan(calibration.stretch[scope]) & (scope != calibration.prices.scope)
    doubt = _scatter(calibration, measured - slack) * (total if modelled else abs(total - measured))
    lead = np.where(ratio == 1, calibration.service.lead_ns, np.nan_to_num(new_latency))
    doubtful = unfitted
    if target.prices is not calibration.prices:
        doubtful = unfitted | (unbacked_collectives(target) & (ratio != 1))
    doubt = np.where(doubtful, np.maximum(doubt, UNFITTED_DOUBT * total), doubt)
    return Transfers(np.minimum(lead, total), total, ratio, scope, unfitted, doubt, replaced)


def _fitted_parts(
    run: Collectives, calibration: Calibration, whole_ns: Floats, modelled: bool
) -> tuple[Floats, Floats]:
    latency, wire = calibration.latency_ns, calibration.wire_ns
    if modelled:
        return latency, wire
    size = np.array([group.size for group in run.groups], dtype=np.int64)[run.table["group"]]
    size[run.table["operation"].isin(["send", "recv", "send_recv"])] = 2
    may_wait = (run.table["members"] < size) & (run.table["size_bytes"] >= LATENCY_BOUND_BYTES)
    most = np.where(may_wait, _MOST_LATENCY_FACTOR * calibration.prices.hops_ns, np.inf)
    quicker = np.minimum(whole_ns / np.maximum(latency + wire, 1e-9), 1)
    return np.minimum(latency * quicker, most), wire * quicker


def _new_latency(calibration: Calibration, target: Target, latency: Floats) -> Floats:
    """The model's further hops are added as they are; fewer take time off in proportion."""
    old, new = calibration.prices.latency_ns, target.prices.latency_ns
    return np.asarray(latency * np.minimum(new / old, 1) + np.maximum(new - old, 0))


def _new_wire(calibration: Calibration, target: Target, wire: Floats) -> Floats:
    """The slower scope decides. A call's own shortfall is charged to its outer scope."""
    old = calibration.prices
    with np.errstate(invalid="ignore", divide="ignore"):
        most = wire / old.wire_ns  # more than this, and the scope would have made the call longer
    usual = np.nan_to_num(calibration.stretch, nan=1)[:, None]
    stretch = np.where(old.scope == [[LOCAL], [NETWORK]], most, np.fmin(usual, most))
    by_scope = np.nan_to_num(stretch, posinf=0) * target.prices.wire_ns / target.speed[:, None]
    return np.asarray(by_scope.max(axis=0))


def _scatter(calibration: Calibration, measured: Floats) -> float:
    """The time-weighted mean of the fit's relative errors."""
    known = calibration.prices.known
    misses = abs(calibration.latency_ns + calibration.wire_ns - measured)[known]
    return float(np.clip(misses.sum() / max(measured[known].sum(), 1), _LEAST_DOUBT, 1))
