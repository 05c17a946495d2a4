"""To whom the loaded ranks send in each collective, and over which kind of link."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.routing import find_routes
from hta_replay.flows.algorithms import pattern
from hta_replay.flows.batches import Batch
from hta_replay.predict.network.prices import LOCAL, NETWORK, SCOPE_NAMES, network_links
from hta_replay.predict.network.resize import Resize
from hta_replay.predict.network.target import Target

_ENDS = ["source", "destination"]


def routes_of(
    batches: Sequence[Batch], splits: pd.DataFrame, target: Target, senders: Ints
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each collective's `pattern`, and each pattern's flows from the ranks in `senders`.

    Collectives that differ only in size share a pattern, which has the number of the first. A flow
    has `rank`, `peer`, `link`, and its `share` of the collective's `whole_bytes`.
    """
    fabric, algorithm, resize = target.fabric, target.prices.algorithm, target.resize
    number, group_size = np.arange(len(algorithm)), np.zeros(len(algorithm), dtype=np.int64)
    whole, exact = np.nan_to_num(target.prices.size_bytes), np.zeros(len(algorithm), dtype=bool)
    found = []
    for batch in map(resize.moved, batches) if resize else batches:
        group_size[batch.collectives] = len(batch.ranks)
        # An all-to-all's recorded splits say nothing of another group size.
        if batch.has_splits and (not resize or batch.operation == "send"):
            exact[batch.collectives] = algorithm[batch.collectives] != ""
            continue
        for name in set(algorithm[batch.collectives]) - {""}:
            own = batch.collectives[algorithm[batch.collectives] == name]
            number[own] = own[0]
            found.append(_modelled(batch, name, fabric, senders).assign(pattern=own[0]))
    whole[exact] = 1
    found.append(_recorded(splits[exact[splits["collective"]]], fabric, resize))
    patterns = {"pattern": number, "whole_bytes": whole, "group_size": group_size}
    routes = _between_ranks(pd.concat(found, ignore_index=True), fabric)
    return pd.DataFrame(patterns).assign(algorithm=algorithm), routes


def renumbered(ranks: Ints, resize: Resize | None) -> Ints:
    """As the predicted job numbers them."""
    if not resize:
        return ranks
    outer, inner = np.divmod(ranks, resize.stride * resize.replicas)
    block = resize.stride * resize.new_replicas
    return np.asarray(outer * block + inner % block)


def _modelled(batch: Batch, algorithm: str, fabric: Fabric, senders: Ints) -> pd.DataFrame:
    made = pattern(batch.operation, algorithm, batch.ranks, fabric, stepwise=False)
    own = np.isin(_rank_of_node(fabric)[made.source], senders) & (made.share > 0)
    ends = {"source": made.source[own], "destination": made.destination[own]}
    return pd.DataFrame(ends).assign(share=made.share[own])


def _recorded(splits: pd.DataFrame, fabric: Fabric, resize: Resize | None) -> pd.DataFrame:
    source, destination = (renumbered(splits[end].to_numpy(np.int64), resize) for end in _ENDS)
    stays = (np.maximum(source, destination) < len(fabric.gpu_nodes)) & (source != destination)
    return pd.DataFrame(
        {
            "source": fabric.gpu_nodes[source[stays]],
            "destination": fabric.gpu_nodes[destination[stays]],
            "share": splits["bytes"].to_numpy(np.float64)[stays],
            "pattern": splits["collective"].to_numpy(np.int64)[stays],
        }
    )


def _between_ranks(flows: pd.DataFrame, fabric: Fabric) -> pd.DataFrame:
    source, destination = (flows[end].to_numpy(np.int64, copy=True) for end in _ENDS)
    crosses = np.zeros(len(flows), dtype=bool)
    if len(flows):
        routes = find_routes(fabric, source, destination)
        crosses[routes.hop_flow[network_links(fabric)[routes.hop_link]]] = True
    rank = _rank_of_node(fabric)
    link = np.where(crosses, SCOPE_NAMES[NETWORK], SCOPE_NAMES[LOCAL])
    return flows[["pattern", "share"]].assign(rank=rank[source], peer=rank[destination], link=link)


def _rank_of_node(fabric: Fabric) -> Ints:
    rank = np.full(len(fabric.node_kind), -1)
    rank[fabric.gpu_nodes] = np.arange(len(fabric.gpu_nodes))
    return rank
