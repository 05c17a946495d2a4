"""JSON values as exact int64 numbers, without ever wrapping around."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any

import msgspec
import numpy as np

from hta_replay.arrays import Floats, Ints

# Times stop here (127 years), so that a sum of two still fits in an int64.
SATURATED_NS = 4 * 10**18
MISSING_NS = -(2**63)

_SATURATED_US = SATURATED_NS // 1000
_FLOAT_IS_EXACT_BELOW_US = 2**43

# A float64 tells nanoseconds apart only below 2**43 microseconds, so a larger one fails validation.
Time = int | Annotated[float, msgspec.Meta(gt=-(2**43), lt=2**43)] | str | None
_decode_times = msgspec.json.Decoder(list[Time]).decode
_NO_TIMES = (ValueError, msgspec.DecodeError, RecursionError)
_EPOCH_TIMES = re.compile(rb"(?:[1-3]\d{15}\.\d{1,3}+,)++")


def to_nanoseconds(microseconds: Sequence[Any]) -> Ints:
    """Numbers, numbers as text, or their JSON. What is no number becomes `MISSING_NS`."""
    try:
        return _from_floats(np.frombuffer(struct.pack(f"{len(microseconds)}d", *microseconds)))
    except struct.error:
        if msgspec.Raw in map(type, microseconds):
            return _from_json(microseconds)
    values = np.array([to_float(value) for value in microseconds])
    result, size = _from_floats(values), np.abs(values)
    long = np.flatnonzero((size >= _FLOAT_IS_EXACT_BELOW_US) & (size < _SATURATED_US)).tolist()
    as_text = [i for i in long if type(microseconds[i]) is str]
    result[as_text] = [round(Decimal(microseconds[i]) * 1000) for i in as_text]
    return result


def _from_floats(values: Floats) -> Ints:
    missing = np.isnan(values)
    values = np.clip(np.where(missing, 0, values), -_SATURATED_US, _SATURATED_US)
    whole = np.floor(values)
    result: Ints = whole.astype(np.int64) * 1000 + np.rint((values - whole) * 1000).astype(np.int64)
    result[missing] = MISSING_NS
    return result


def _from_json(times: Sequence[Any]) -> Ints:
    with suppress(TypeError, *_NO_TIMES):
        text = b",".join(times)
        if not _EPOCH_TIMES.fullmatch(text + b","):
            return to_nanoseconds(_decode_times(b"[%b]" % text))
        # The whole and the fraction each fit a float64.
        parts = to_nanoseconds(_decode_times(b"[%b]" % text.replace(b".", b",0.")))
        return parts[::2] + parts[1::2]
    return to_nanoseconds([_decoded(t) if type(t) is msgspec.Raw else t for t in times])


def _decoded(time: msgspec.Raw) -> Time:
    try:
        return _decode_times(b"[%b]" % time)[0]
    except _NO_TIMES:
        return str(time, "latin-1")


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
        rounded = to_float(value)  # "7.0" or "1e3"
        return int(rounded) if 0 <= rounded < 2**53 else -1
    return number if 0 <= number < 2**63 else -1
