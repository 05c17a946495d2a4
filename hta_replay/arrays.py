"""Names for the array types in use, and indexing of arrays whose items have several parts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Records = NDArray[Any]  # a structured array, whose fields compiled code reads as attributes
Record = Any


def records(count: int, **fields: type) -> Records:
    """Zeroed. What is used together lies together, which spares cache misses."""
    return np.zeros(count, dtype=np.dtype(list(fields.items()), align=True))


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For items that each have `counts` parts: every part's item, and its place in that item."""
    item = np.repeat(np.arange(len(counts)), counts)
    return item, np.arange(len(item)) - (np.cumsum(counts) - counts)[item]


def by_key(keys: Ints, key_count: int) -> tuple[Ints, Ints]:
    """`order[first[k] : first[k + 1]]` are the indices that have the key `k`."""
    order = np.argsort(keys, kind="stable")
    return np.searchsorted(keys[order], np.arange(key_count + 1)), order
