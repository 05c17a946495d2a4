"""The network that a what-if asks about, with the run's collectives priced on it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Floats, Ints
from hta_replay.collectives.match import Collectives
from hta_replay.errors import InputError
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.placement import Placement
from hta_replay.flows.batches import Batch
from hta_replay.predict.network.calibration import Calibration, fabric_for
from hta_replay.predict.network.exchanges import avoids_nvlink, over_nvlink
from hta_replay.predict.network.placed import check_kernels, placement_of
from hta_replay.predict.network.prices import (
    MOST_ALL_TO_ALL_RANKS,
    MOST_RANKS,
    Prices,
    can_price,
    price,
)
from hta_replay.predict.network.resize import Resize, plan_resize
from hta_replay.predict.what_if import WhatIf


class Target(NamedTuple):
    fabric: Fabric
    prices: Prices
    speed: Floats  # by scope: the factor on its links' bandwidth, which the prices leave out
    resize: Resize | None
    batches: list[Batch]  # with the ranks of the predicted job
    gpus: Ints  # by such a rank: its GPU
    placement: Placement | None = None


def target_of(run: Collectives, calibration: Calibration, what_if: WhatIf) -> Target:
    speed = what_if.bandwidth * np.array([what_if.nvlink_bandwidth, what_if.network_bandwidth])
    world_size, batches, resize = what_if.world_size or run.world_size, calibration.batches, None
    placement = placement_of(what_if, run)
    relinked = what_if.expert_nvlink and avoids_nvlink(batches)
    moved = what_if.fabric or what_if.slow_links or placement or relinked
    if world_size == run.world_size and not moved:
        gpus = np.arange(len(calibration.fabric.gpu_nodes))
        return Target(calibration.fabric, calibration.prices, speed, None, batches, gpus)
    if world_size != run.world_size:
        resize = plan_resize(run, batches, world_size)
        if world_size <= MOST_RANKS:
            batches = [resize.moved(batch) for batch in batches]
        if world_size > MOST_RANKS or not all(map(can_price, batches)):
            raise InputError(
                f"A world size of {world_size:,} is past the model's limit of {MOST_RANKS:,} "
                f"ranks, or {MOST_ALL_TO_ALL_RANKS:,} in one all-to-all."
            )
    spec = what_if.fabric or calibration.spec
    if placement:
        fabric, gpus = placement.on(spec)
        if any(batch.ranks.max() >= len(gpus) for batch in batches):
            raise InputError(
                "The trace's groups name ranks beyond its world size, which have no place."
            )
    else:
        fabric = fabric_for(spec, batches, world_size)
        gpus = np.arange(len(fabric.gpu_nodes))
    if placement or what_if.fabric or resize:
        check_kernels(run, placement, fabric, gpus, resize)
    fabric = _with_slow_links(fabric, what_if, world_size, gpus)
    # No kernel that runs on NVLink across hosts leaves it unused.
    if relinked or (_spans_hosts(fabric) and not _spans_hosts(calibration.fabric)):
        batches = over_nvlink(batches, True)
    sending = [batch for batch in batches if batch.ranks.min() < batch.ranks.max()]
    prices = price(sending, len(run.table), fabric, world_size, gpus)
    left_alone = calibration.prices.known & ~prices.known
    prices.wire_ns[:, left_alone] = prices.latency_ns[left_alone] = prices.hops_ns[left_alone] = 0
    return Target(fabric, prices, speed, resize, batches, gpus, placement)


def _spans_hosts(fabric: Fabric) -> bool:
    return fabric.hardware.gpus_per_domain > fabric.hardware.gpus_per_host


def _with_slow_links(fabric: Fabric, what_if: WhatIf, world_size: int, gpus: Ints) -> Fabric:
    rate = fabric.bits_per_s.copy()
    for rank, factor in what_if.slow_links.items():
        if rank >= world_size:
            raise InputError(f"There is no rank {rank} to slow: the job has {world_size:,}.")
        node = fabric.gpu_nodes[gpus[rank : rank + 1]]
        rate[np.isin(fabric.link_from, node) | np.isin(fabric.link_to, node)] *= factor
    return replace(fabric, bits_per_s=rate)
