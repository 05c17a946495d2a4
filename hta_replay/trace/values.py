"""JSON values as exact int64 numbers, without ever wrapping around."""

import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from hta_replay.arrays import Ints

# Times stop here (127 years), so that a sum of two still fits in an int64.
SATURATED_NS = 4 * 10**18
MISSING_NS = -(2**63)

_SATURATED_US = SATURATED_NS // 1000
_FLOAT_IS_EXACT_BELOW_US = 2**43


def to_nanoseconds(microseconds: Sequence[Any]) -> Ints:
    """Numbers, or numbers as text. What is no number becomes `MISSING_NS`."""
    try:
        values = np.frombuffer(struct.pack(f"{len(microseconds)}d", *microseconds))
    except struct.error:
        values = np.array([to_float(value) for value in microseconds])
    missing = np.isnan(values)
    values = np.clip(np.where(missing, 0, values), -_SATURATED_US, _SATURATED_US)
    whole = np.floor(values)
    result: Ints = whole.astype(np.int64) * 1000 + np.rint((values - whole) * 1000).astype(np.int64)
    result[missing] = MISSING_NS
    size = np.abs(values)
    long = np.flatnonzero((size >= _FLOAT_IS_EXACT_BELOW_US) & (size < _SATURATED_US)).tolist()
    as_text = [i for i in long if type(microseconds[i]) is str]
    result[as_text] = [round(Decimal(microseconds[i]) * 1000) for i in as_text]
    return result


def to_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return np.inf if value > 0 else -np.inf
    except (TypeError, ValueError):
        return np.nan


def to_integer(value: Any) -> int:
    """A count or an id, as a number or as text. -1 if it is none or exceeds an int64."""
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        return -1
    return number if 0 <= number < 2**63 else -1
