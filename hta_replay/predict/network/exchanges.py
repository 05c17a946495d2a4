"""What a run's own times say of its expert exchanges, whose sizes come from a model's shape."""

from collections.abc import Sequence

import numpy as np

from hta_replay.arrays import Flags, Floats
from hta_replay.collectives.experts import PER_EXPERT
from hta_replay.collectives.match import Collectives
from hta_replay.collectives.model_sizes import FROM_MODEL
from hta_replay.errors import InputError
from hta_replay.fabric.model import Fabric
from hta_replay.flows.batches import Batch
from hta_replay.predict.network.prices import Prices, price

_QUICK = 0.1  # the quantile of transfers that hold the least waiting for ranks not loaded
_CLEARLY_SLOWER = 1.5


def with_links_as_recorded(run: Collectives, batches: list[Batch], fabric: Fabric) -> list[Batch]:
    """DeepEP's low-latency kernels have one name with NVLink and without. Their times differ."""
    direct = [batch for batch in batches if batch.exchange and batch.exchange.backend == PER_EXPERT]
    if not direct:
        return batches
    own = np.concatenate([batch.collectives for batch in direct])
    try:
        with_nvlink, without = (
            model_ns(price(over_nvlink(direct, uses), len(run.table), fabric, run.world_size))[own]
            for uses in (True, False)
        )
    except InputError:  # the fabric has no network
        return batches
    measured = (run.table["transfer_ns"].to_numpy() - head_start_ns(run))[own]
    nearer = np.quantile(measured / np.sqrt(with_nvlink * without), _QUICK) > 1
    told_apart = np.median(without / with_nvlink) > _CLEARLY_SLOWER
    return over_nvlink(batches, False) if nearer and told_apart else batches


def over_nvlink(batches: Sequence[Batch], uses: bool) -> list[Batch]:
    return [
        batch._replace(exchange=batch.exchange._replace(nvlink=uses))
        if batch.exchange and batch.exchange.backend == PER_EXPERT
        else batch
        for batch in batches
    ]


def avoids_nvlink(batches: Sequence[Batch]) -> bool:
    return any(batch.exchange and not batch.exchange.nvlink for batch in batches)


def model_ns(prices: Prices) -> Floats:
    return prices.latency_ns + prices.slowest_ns


def sized_by_model(run: Collectives, prices: Prices) -> Flags:
    return np.asarray(prices.known & (run.table["size_source"] == FROM_MODEL).to_numpy())


def head_start_ns(run: Collectives) -> Floats:
    """By collective: how long its tokens travelled before any rank's receive half began."""
    known = run.sizing.exchanges["head_start_ns"]
    return known.reindex(run.table.index, fill_value=0).to_numpy(dtype=np.float64)


def slack_ns(run: Collectives, prices: Prices, measured_ns: Floats) -> Floats:
    """The part of a head start that the model has no use for: the tokens were there already."""
    return np.asarray(np.minimum(head_start_ns(run), np.fmax(measured_ns - model_ns(prices), 0)))
