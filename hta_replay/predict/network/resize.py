"""The same job with more or fewer data-parallel replicas."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Ints
from hta_replay.collectives.groups import Group
from hta_replay.collectives.match import Collectives
from hta_replay.errors import InputError
from hta_replay.flows.batches import Batch

_SUM_GRADIENTS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
_SERVING = re.compile(r"(?:vllm|sglang|sgl_kernel|deep_ep)::")


class Resize(NamedTuple):
    """Ranks that differ only in their replica lie `stride` apart."""

    stride: int
    replicas: int
    new_replicas: int

    def survives(self, ranks: Ints) -> Flags:
        return ranks // self.stride % self.replicas < self.new_replicas

    def spans(self, ranks: Sequence[int] | Ints) -> bool:
        """Whether a group has members in every replica, so that it changes in size."""
        return len(np.unique(np.asarray(ranks) // self.stride % self.replicas)) == self.replicas

    def moved(self, batch: Batch) -> Batch:
        ranks = self.moved_group(batch.ranks, batch.operation == "send")
        growth = len(ranks) / len(batch.ranks)
        batch = batch._replace(size_bytes=batch.size_bytes * growth) if batch.grows else batch
        return batch._replace(ranks=ranks)

    def moved_group(self, old: Ints, is_send: bool = False) -> Ints:
        outer, inner = np.divmod(old, self.stride * self.replicas)
        replica, inner = np.divmod(inner, self.stride)
        first = outer * self.stride * self.new_replicas + inner
        if is_send or not self.spans(old):
            shift = max(0, replica.max() + 1 - self.new_replicas)
            ranks = first + self.stride * np.maximum(replica - shift, 0)
            return np.asarray(ranks if is_send else np.unique(ranks))
        ranks = np.add.outer(np.unique(first), self.stride * np.arange(self.new_replicas))
        return np.unique(ranks)


def plan_resize(run: Collectives, batches: Sequence[Batch], world_size: int) -> Resize:
    ranks = _expert_replicas(run, batches) or _data_parallel_group(run, batches).ranks
    stride, replicas = ranks[1] - ranks[0], len(ranks)
    replica_size = run.world_size // replicas
    if world_size % replica_size:
        raise InputError(
            f"One replica of this job takes {replica_size:,} ranks, so the world size must be a "
            f"multiple of that, not {world_size:,}."
        )
    return Resize(stride, replicas, world_size // replica_size)


def _expert_replicas(run: Collectives, batches: Sequence[Batch]) -> range | None:
    """A server spreads its experts over all data-parallel ranks."""
    spread = (len(batch.ranks) for batch in batches if batch.exchange or batch.grows)
    replicas, rest = divmod(run.world_size, run.sizing.shards)
    fits = run.world_size in spread and replicas > 1 and not rest
    return range(0, run.world_size, run.sizing.shards) if fits else None


def _data_parallel_group(run: Collectives, batches: Sequence[Batch]) -> Group:
    """The one so described; else the busiest that skips ranks, as DP does; else the world."""
    moved: Counter[Group] = Counter()
    for batch in batches:
        group = run.groups[batch.group]
        regular = isinstance(group.ranks, range) and not run.world_size % len(group.ranks)
        if regular and batch.operation in _SUM_GRADIENTS and group.role in ("", "dp", "ep_dp"):
            moved[group] += int(batch.size_bytes.sum())
    described = [group for group in moved if group.role == "dp"]
    if described:
        return max(described, key=lambda group: (group.ranks[1] - group.ranks[0], group.size))
    if not run.processes[0].names.str.contains(_SERVING).any():
        busiest = [group for group, _ in moved.most_common()]
        skipping = [group for group in busiest if group.ranks[1] - group.ranks[0] > 1]
        for group in (*skipping, *(each for each in busiest if each.size == run.world_size)):
            return group
    raise InputError(
        "The trace shows no data-parallel group with sized collectives, so it can't tell what "
        "another world size would do. Record a training job on at least 2 replicas, with "
        "record_shapes=True."
    )
