"""The network that a what-if asks about, with the run's collectives priced on it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Floats
from hta_replay.collectives.match import Collectives
from hta_replay.errors import InputError
from hta_replay.fabric.model import Fabric
from hta_replay.predict.network.calibration import Calibration, fabric_for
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


def target_of(run: Collectives, calibration: Calibration, what_if: WhatIf) -> Target:
    speed = what_if.bandwidth * np.array([what_if.nvlink_bandwidth, what_if.network_bandwidth])
    world_size, batches, resize = what_if.world_size or run.world_size, calibration.batches, None
    if world_size == run.world_size and not (what_if.fabric or what_if.slow_links):
        return Target(calibration.fabric, calibration.prices, speed, None)
    if world_size != run.world_size:
        resize = plan_resize(run, batches, world_size)
        if world_size <= MOST_RANKS:
            batches = [resize.moved(batch) for batch in batches]
        if world_size > MOST_RANKS or not all(map(can_price, batches)):
            raise InputError(
                f"A world size of {world_size:,} is past the model's limit of {MOST_RANKS:,} "
                f"ranks, or {MOST_ALL_TO_ALL_RANKS:,} in one all-to-all."
            )
    fabric = fabric_for(what_if.fabric or calibration.spec, batches, world_size)
    fabric = _with_slow_links(fabric, what_if, world_size)
    sending = [batch for batch in batches if batch.ranks.min() < batch.ranks.max()]
    prices = price(sending, len(run.table), fabric, world_size)
    left_alone = calibration.prices.known & ~prices.known
    prices.wire_ns[:, left_alone] = prices.latency_ns[left_alone] = prices.hops_ns[left_alone] = 0
    return Target(fabric, prices, speed, resize)


def _with_slow_links(fabric: Fabric, what_if: WhatIf, world_size: int) -> Fabric:
    rate = fabric.bits_per_s.copy()
    for rank, factor in what_if.slow_links.items():
        if rank >= world_size:
            raise InputError(f"There is no rank {rank} to slow: the job has {world_size:,}.")
        node = fabric.gpu_nodes[rank : rank + 1]
        rate[np.isin(fabric.link_from, node) | np.isin(fabric.link_to, node)] *= factor
    return replace(fabric, bits_per_s=rate)
