"""To whom the loaded ranks send in each collective, and over which kind of link."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.fabric.routing import find_routes
from hta_replay.flows.algorithms import pattern
from hta_replay.flows.batches import Batch
from hta_replay.flows.experts import exchange_pattern
from hta_replay.predict.network.prices import LOCAL, NETWORK, SCOPE_NAMES, network_links
from hta_replay.predict.network.resize import Resize
from hta_replay.predict.network.target import Target

_ENDS = ["source", "destination"]


def routes_of(
    splits: pd.DataFrame, target: Target, senders: Ints
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each collective's `pattern`, and each pattern's flows from the ranks in `senders`.

    Collectives that differ only in size share a pattern, which has the number of the first. A flow
    has `rank`, `peer`, `link`, and its `share` of the collective's `whole_bytes`.
    """
    algorithm, resize = target.prices.algorithm, target.resize
    number, group_size = np.arange(len(algorithm)), np.zeros(len(algorithm), dtype=np.int64)
    whole, exact = np.nan_to_num(target.prices.size_bytes), np.zeros(len(algorithm), dtype=bool)
    found = []
    for batch in target.batches:
        group_size[batch.collectives] = len(batch.ranks)
        # An all-to-all's recorded splits say nothing of another group size.
        if batch.has_splits and (not resize or batch.operation == "send"):
            exact[batch.collectives] = algorithm[batch.collectives] != ""
            continue
        for name in set(algorithm[batch.collectives]) - {""}:
            own = batch.collectives[algorithm[batch.collectives] == name]
            number[own] = own[0]
            found.append(_modelled(batch, name, target, senders).assign(pattern=own[0]))
    whole[exact] = 1
    found.append(_recorded(splits[exact[splits["collective"]]], target))
    patterns = {"pattern": number, "whole_bytes": whole, "group_size": group_size}
    routes = _between_ranks(pd.concat(found, ignore_index=True), target)
    return pd.DataFrame(patterns).assign(algorithm=algorithm), routes


def renumbered(ranks: Ints, resize: Resize | None) -> Ints:
    """As the predicted job numbers them."""
    if not resize:
        return ranks
    outer, inner = np.divmod(ranks, resize.stride * resize.replicas)
    block = resize.stride * resize.new_replicas
    return np.asarray(outer * block + inner % block)


def _modelled(batch: Batch, algorithm: str, target: Target, senders: Ints) -> pd.DataFrame:
    gpus, exchange = target.gpus[batch.ranks], batch.exchange
    made = (
        exchange_pattern(exchange, gpus, target.fabric)
        if exchange
        else pattern(batch.operation, algorithm, gpus, target.fabric, stepwise=False)
    )
    own = np.isin(_rank_of_node(target)[made.source], senders) & (made.share > 0)
    ends = {"source": made.source[own], "destination": made.destination[own]}
    return pd.DataFrame(ends).assign(
        share=made.share[own], by_nic=bool(exchange and not exchange.nvlink)
    )


def _recorded(splits: pd.DataFrame, target: Target) -> pd.DataFrame:
    nodes, resize = target.fabric.gpu_nodes[target.gpus], target.resize
    source, destination = (renumbered(splits[end].to_numpy(np.int64), resize) for end in _ENDS)
    stays = (np.maximum(source, destination) < len(nodes)) & (source != destination)
    return pd.DataFrame(
        {
            "source": nodes[source[stays]],
            "destination": nodes[destination[stays]],
            "share": splits["bytes"].to_numpy(np.float64)[stays],
            "pattern": splits["collective"].to_numpy(np.int64)[stays],
            "by_nic": False,
        }
    )


def _between_ranks(flows: pd.DataFrame, target: Target) -> pd.DataFrame:
    fabric = target.fabric
    source, destination = (flows[end].to_numpy(np.int64, copy=True) for end in _ENDS)
    crosses = flows["by_nic"].to_numpy(bool, copy=True)
    if len(flows):
        routes = find_routes(fabric, source, destination)
        crosses[routes.hop_flow[network_links(fabric)[routes.hop_link]]] = True
    rank = _rank_of_node(target)
    link = np.where(crosses, SCOPE_NAMES[NETWORK], SCOPE_NAMES[LOCAL])
    return flows[["pattern", "share"]].assign(rank=rank[source], peer=rank[destination], link=link)


def _rank_of_node(target: Target) -> Ints:
    rank = np.full(len(target.fabric.node_kind), -1)
    rank[target.fabric.gpu_nodes[target.gpus]] = np.arange(len(target.gpus))
    return rank
