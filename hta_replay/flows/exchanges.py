"""Collectives in which members send straight to one another."""

import numpy as np

from hta_replay.arrays import Floats
from hta_replay.flows.compose import flows, in_sequence, real
from hta_replay.flows.pattern import Pattern


def all_to_all(size: int, splits: Floats | None) -> Pattern:
    """The largest send buffer is the full buffer."""
    member = np.arange(size)
    return real(flows(member[:, None], member, _shares(size, splits)))


def scatter(size: int, root: int, splits: Floats | None) -> Pattern:
    return real(flows(root, np.arange(size), _shares(size, splits)))


def shift(size: int) -> Pattern:
    """nccl-tests' sendrecv: every member sends to the next."""
    member = np.arange(size)
    return real(flows(member, (member + 1) % size, 1))


def doubling(size: int) -> Pattern:
    """PAT's all-gather: in each round a member sends all it has, twice as far as before."""
    member = np.arange(size)
    distances = 2 ** np.arange((size - 1).bit_length())
    return in_sequence(
        [flows(member, (member + far) % size, min(far, size - far) / size) for far in distances]
    )


def _shares(size: int, splits: Floats | None) -> Floats:
    if splits is None:
        return np.full(size, 1 / size)
    scaled = splits / (splits.max() or 1)  # so that the sums can't overflow
    shares: Floats = scaled / (scaled.sum(axis=-1).max() or 1)
    return shares
