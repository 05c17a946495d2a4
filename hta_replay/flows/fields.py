"""The fields of a flow file as numbers, and the values that flow records may hold."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hta_replay.arrays import Ints
from hta_replay.errors import InputError
from hta_replay.flows.records import NUMBER_COLUMNS, FlowRecords, first_set

MAX_AMOUNT = 10**15  # bytes or nanoseconds: a petabyte, or 11 days
_AMOUNTS = ("size_bytes", "relative_delay_ns", "duration_ns")
_UNUSED_BY_KERNELS = ("dst", "size_bytes", "layer")
_LONGEST_QUOTE = 40

Blame = Callable[[int, str], InputError]  # from a field's index and what is wrong with it


def whole_numbers(fields: pa.Array, blame: Blame) -> Ints:
    """From text or numbers of any type, none of them null."""
    try:
        return np.asarray(pc.cast(fields, pa.int64()))
    except pa.ArrowInvalid:
        bad = bisect_left(range(len(fields)), True, key=lambda last: _fails(fields[: last + 1]))
    text = str(fields[bad])
    if text.removeprefix("-").isdecimal() and text.isascii():
        raise blame(bad, f"{quoted(text)} does not fit in 64 bits.")
    raise blame(bad, f"{quoted(text)} is not a whole number in plain digits.")


def _fails(fields: pa.Array) -> bool:
    try:
        pc.cast(fields, pa.int64())
    except pa.ArrowInvalid:
        return True
    return False


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")


def check_values(records: FlowRecords) -> None:
    """Refuse what is wrong on any fabric, and whatever the flows depend on."""
    origin, is_flow = records.origin, records.is_flow
    if records.table.empty:
        raise InputError(f"{origin.file}: there are no flows in it.")
    for column in NUMBER_COLUMNS:
        values = records.numbers(column)
        if column in _UNUSED_BY_KERNELS:
            values = np.where(is_flow, values, 0)
        if (row := first_set(values < 0)) is not None:
            raise origin.error(row, f"{column} is {values[row]}, and can't be negative.")
        if column in _AMOUNTS and (row := first_set(values > MAX_AMOUNT)) is not None:
            problem = f"{column} is {values[row]}, above the limit of 10^15. Check its unit."
            raise origin.error(row, problem)
    ids = records.numbers("flow_id")
    if (row := first_set(pd.Index(ids).duplicated())) is not None:
        earlier = origin.place(int(np.argmax(ids == ids[row])))
        raise origin.error(row, f"flow_id {ids[row]} is already on {earlier}. Ids must be unique.")
    source = records.numbers("src")
    if (row := first_set(is_flow & (source == records.numbers("dst")))) is not None:
        problem = f"flow {ids[row]} goes from node {source[row]} to itself. Correct or remove it."
        raise origin.error(row, problem)
