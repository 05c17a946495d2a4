"""Exact percentiles of more durations than fit in memory, by reading them twice.

The first reading counts them in narrow bins. The second keeps those of the bins that matter.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from hta_replay.archive.fleet_sums import Sums, summed
from hta_replay.arrays import Floats, Ints

# Floats from 0 up are in the order of their bits. The first 20 make bins at most 0.4% wide.
_SHIFT = 44
_BINS = 1 << (63 - _SHIFT)


def percentiles(
    read: Callable[[], Iterable[Floats]], percents: Sequence[float]
) -> tuple[int, Floats | None]:
    """The count, and what `np.percentile` gives. None if the two readings differ.

    No value may be negative or NaN.
    """
    counts = np.zeros(_BINS, dtype=np.int64)
    for values in filter(len, read()):
        bins = _bins(values)
        own = np.bincount(bins - (lowest := bins.min()))
        counts[lowest : lowest + len(own)] += own
    if not (total := int(counts.sum())):
        return 0, np.full(len(percents), np.nan)

    places = np.array(percents) / 100 * (total - 1)
    around = np.stack([np.floor(places), np.ceil(places)]).astype(np.int64)
    bin_of = np.searchsorted(counts.cumsum(), around, side="right")
    matters = np.zeros(_BINS, dtype=bool)
    matters[bin_of] = True
    kept = Sums("value")
    kept.add(_counted(np.zeros(0)))
    for values in read():
        kept.add(_counted(values[matters[_bins(values)]]))

    distinct = kept.pop().sort_by("value")
    reached = distinct["count"].to_numpy().cumsum()
    if not len(reached) or reached[-1] != counts[matters].sum():
        return total, None
    among_kept = around - (counts * ~matters).cumsum()[bin_of]
    low, high = distinct["value"].to_numpy()[np.searchsorted(reached, among_kept, side="right")]
    return total, low + (high - low) * (places - around[0])


def _bins(values: Floats) -> Ints:
    return np.abs(values).view(np.int64) >> _SHIFT  # -0.0 has the sign bit


def _counted(values: Floats) -> pa.Table:
    return summed(pa.table({"value": values, "count": np.ones(len(values), np.int64)}), ["value"])
