"""Tell ranks of one job from those of another that ran at the same time, whatever their clocks."""

import numpy as np

from hta_replay.arrays import Ints
from hta_replay.trace.columns import Columns
from hta_replay.trace.kinds import Kind, kernel_patterns, refine_kind

_ENDS_COMPARED = 128
_NEIGHBOURS = 256  # on either side, among which an end's partner is looked for
_SAME_END_NS = 10_000


def communication_ends(columns: Columns, rows: slice) -> Ints:
    """In order."""
    patterns = kernel_patterns({})
    tracks, names = columns.vocabularies["track"], columns.vocabularies["name"]
    on_device = np.array([str(track.category).lower() == "kernel" for track in tracks], dtype=bool)
    kernels = rows.start + np.flatnonzero(on_device[columns.arrays["track"][rows]])
    codes, of_kernel = np.unique(columns.arrays["name"][kernels], return_inverse=True)
    kinds = [refine_kind(Kind.COMPUTE, str(names[code]), patterns) for code in codes]
    kernels = kernels[np.isin(kinds, (Kind.COMMUNICATION, Kind.FUSED))[of_kernel]]
    return np.sort(columns.arrays["start_ns"][kernels] + columns.arrays["dur_ns"][kernels])


def share_in_lockstep(own: Ints, other: Ints) -> float:
    """Of a sample of one rank's ends: those that the other has too, under the best clock offset."""
    if not len(own) or not len(other):
        return 0
    sample = own[:: -(-len(own) // _ENDS_COMPARED)]
    width = min(2 * _NEIGHBOURS, len(other))
    first = np.clip(np.searchsorted(other, sample) - _NEIGHBOURS, 0, len(other) - width)
    offsets = np.sort((other[first[:, None] + np.arange(width)] - sample[:, None]).ravel())
    together = np.searchsorted(offsets, offsets + _SAME_END_NS) - np.arange(len(offsets))
    return min(float(together.max()) / len(sample), 1)
