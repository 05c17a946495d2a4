"""Fit the collective model to a run's own transfers, on the fabric that it ran on."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.collectives.match import Collectives
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.presets import PRESETS
from hta_replay.fabric.resolve import open_fabric
from hta_replay.flows.batches import Batch, batches_of, on_gloo
from hta_replay.predict.cluster import gpus_needed, guess_fabric
from hta_replay.predict.network.exchanges import slack_ns, with_links_as_recorded
from hta_replay.predict.network.fit import LATENCY_BOUND_BYTES, Line, fit_line
from hta_replay.predict.network.ports import measured_service, port_of
from hta_replay.predict.network.prices import LOCAL, MOST_RANKS, NETWORK, Prices, can_price, price

Spec = str | os.PathLike[str]

_LEAST_LIKELY_STRETCH = 0.7
_LEAST_GAIN = 1.05
_SPEED_OPTIONS = ("nvlink_gbit", "nic_gbit")  # by scope
_WIDEST_PORT = 64
_BEST_SHARE = 0.9  # the quantile of speed that shows what one transfer can do


class Service(NamedTuple):
    """How the measured transfers would have gone without sharing a port."""

    width: Floats  # by scope
    shares: Flags  # by collective: it takes part in the sharing
    lead_ns: Ints  # by collective: latency, in which it holds no port
    call_ns: Floats  # by call: from then on
    alone_ns: Floats  # by collective: both, evened out among calls alike that overlapped


@dataclass(frozen=True, eq=False)
class Calibration:
    spec: Spec
    guessed: bool
    fabric: Fabric
    batches: list[Batch]
    prices: Prices
    service: Service
    # By collective; -1 and NaN for one without a price
    family: Ints  # its operation, among as many ranks and over the same links, has one fit
    latency_ns: Floats
    wire_ns: Floats
    latency_fitted: Flags
    # By scope: fitted over modelled wire time. NaN where the trace has no large transfer.
    stretch: Floats


def calibrate(
    run: Collectives, recorded_on: Spec | None, fit_to: Flags | None = None
) -> Calibration:
    """`fit_to` marks the collectives that the fit may see; by default, all."""
    batches = [batch for batch in batches_of(run) if can_price(batch)]
    spec = recorded_on or guess_fabric(run)
    fitted = _calibrate(run, batches, spec, not recorded_on, fit_to)
    # Gloo's links, whose speed nothing names, are taken to have been full. So are links that
    # carried more than the guess allows.
    full = fitted.stretch < (np.inf if on_gloo(run) else _LEAST_LIKELY_STRETCH)
    # Sizes from a model's shape are less sure than the guess.
    if recorded_on or not full.any() or run.sizing.stated:
        return fitted
    name, _, options = str(spec).partition(":")
    gbit = np.array([PRESETS[name].nvlink_gbit, PRESETS[name].nic_gbit]) / fitted.stretch
    speeds = [f"{_SPEED_OPTIONS[scope]}={gbit[scope]:.4g}" for scope in np.flatnonzero(full)]
    spec = f"{name}:{','.join(filter(None, [options, *speeds]))}"
    raised = _calibrate(run, batches, spec, True, fit_to)
    # Where NCCL's own limits set the model's time, faster links explain nothing.
    helps = on_gloo(run) or (raised.stretch[full] > _LEAST_GAIN * fitted.stretch[full]).any()
    return raised if helps else fitted


def fabric_for(spec: Spec, batches: list[Batch], world_size: int) -> Fabric:
    """For the whole job, whose other groups share its links."""
    gpus = max(gpus_needed(batches), min(world_size, MOST_RANKS))
    return open_fabric(spec, gpus if batches else 1)


def _calibrate(
    run: Collectives, batches: list[Batch], spec: Spec, guessed: bool, fit_to: Flags | None
) -> Calibration:
    fabric = fabric_for(spec, batches, run.world_size)
    batches = with_links_as_recorded(run, batches, fabric)
    prices = price(batches, len(run.table), fabric, run.world_size)
    size = prices.size_bytes
    family = _families(batches, prices)
    service = _service(run, prices, family)
    whole_ns = service.alone_ns - slack_ns(run, prices, service.alone_ns)
    latency_ns, wire_ns = np.full((2, len(size)), np.nan)
    latency_fitted = np.zeros(len(size), dtype=bool)
    for number in range(family.max(initial=-1) + 1):
        own = family == number
        seen = own & fit_to if fit_to is not None and (own & fit_to).any() else own
        per_byte = prices.slowest_ns[own] / size[own]
        expected = Line(prices.hops_ns[own].min(), per_byte.min(), False)
        line = fit_line(size[seen], whole_ns[seen], expected)
        latency_ns[own], wire_ns[own] = line.latency_ns, line.ns_per_byte * size[own]
        latency_fitted[own] = line.latency_fitted
    stretch = np.array([_ratio(wire_ns, prices.slowest_ns, own) for own in _large(prices)])
    fit = family, latency_ns, wire_ns, latency_fitted
    return Calibration(spec, guessed, fabric, batches, prices, service, *fit, stretch)


def _families(batches: list[Batch], prices: Prices) -> Ints:
    family = np.full(len(prices.flows), -1)
    numbers: dict[object, int] = {}
    for batch in batches:
        key = batch.operation, batch.exchange, batch.group, prices.scope[batch.collectives[0]]
        family[batch.collectives] = numbers.setdefault(key, len(numbers))
    return family


def _large(prices: Prices) -> list[Flags]:
    """By scope, the collectives whose time tells of its bandwidth."""
    large = prices.known & (prices.size_bytes >= LATENCY_BOUND_BYTES)
    return [large & (prices.scope == scope) for scope in (LOCAL, NETWORK)]


def _ratio(part: Floats, whole: Floats, which: Flags) -> float:
    ratio = part[which].sum() / max(whole[which].sum(), 1e-9)
    return float(np.clip(ratio, 1e-4, 1e6)) if ratio > 0 else np.nan


def _service(run: Collectives, prices: Prices, family: Ints) -> Service:
    table, calls = run.table, run.calls
    transfer, collective = table["transfer_ns"].to_numpy(), calls["collective"].to_numpy()
    lead = np.minimum(np.nan_to_num(prices.hops_ns), transfer // 2).astype(np.int64)
    # A send or receive whose partner was not loaded is mostly a wait for it.
    lonely = table["operation"].isin(["send", "recv", "send_recv"]) & (table["members"] < 2)
    shares = prices.known & ~lonely.to_numpy()
    width = _widths(run, prices, (transfer - lead).astype(np.float64))

    on_port = shares[collective] & calls["waits"].to_numpy()
    own, scope = collective[on_port], prices.scope[collective]
    arrival = table["arrival_ns"].to_numpy()[own]
    times = arrival + lead[own], arrival + transfer[own]
    served, busy_period = measured_service(
        port_of(calls, scope)[on_port], *times, width[scope[on_port]]
    )
    call_ns = (transfer - lead)[collective].astype(np.float64)
    call_ns[on_port] = served

    # Real sharing is not even, so only the sum over transfers that overlap can be trusted.
    parts = pd.DataFrame({"served": served, "expected": prices.slowest_ns[own]})
    sums = parts.groupby([busy_period, family[own]]).transform("sum")
    evened = call_ns.copy()
    evened[on_port] = (parts["expected"] * sums["served"] / sums["expected"]).fillna(
        parts["served"]
    )
    alone = lead + np.bincount(collective, evened, len(table)) / np.bincount(collective)
    return Service(width, shares, lead, call_ns, alone)


def _widths(run: Collectives, prices: Prices, sending_ns: Floats) -> Floats:
    """Transfers that reach half of the links' speed leave room for a second. TCP fills them."""
    width = np.ones(2)
    for scope, own in enumerate(_large(prices)):
        if own.any() and not on_gloo(run):
            best = np.quantile(prices.slowest_ns[own] / np.maximum(sending_ns[own], 1), _BEST_SHARE)
            width[scope] = 1 / np.clip(best, 1 / _WIDEST_PORT, 1)
    return width
