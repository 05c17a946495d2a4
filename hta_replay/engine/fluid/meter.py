"""Each link's bytes in bins of time."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Record, Records, records
from hta_replay.compiled import inlined
from hta_replay.engine.fluid.network import Network
from hta_replay.engine.plan import LinkUse
from hta_replay.errors import InputError

MOST_ROWS = 50_000_000

_BUFFER_ROWS = 1 << 16
_ROUNDING_BYTES = 1e-3


class Meter(NamedTuple):
    state: Record
    rows: Records  # a buffer, which `take_rows` empties


def new_meter(bin_ns: int, links: int) -> Meter:
    state = records(1, bin_ns=np.int64, bin=np.int64, rows=np.int64, rows_taken=np.int64)
    state["bin_ns"] = bin_ns
    rows = records(links + _BUFFER_ROWS, link=np.int64, bin=np.int64, wire_bytes=np.float64)
    return Meter(state[0], rows)


@inlined
def close_bins(meter: Meter, network: Network, until_ns: int) -> bool:
    """Record the bins that end before `until_ns`. False if the buffer filled up first."""
    state = meter.state
    while (state.bin + 1) * state.bin_ns < until_ns:
        if state.rows > _BUFFER_ROWS:
            return False
        busy = _close_bin(meter, network)
        state.bin = state.bin + 1 if busy else (until_ns - 1) // state.bin_ns
    network.state.bin_left_ns = (state.bin + 1) * state.bin_ns - until_ns
    return True


@inlined
def _close_bin(meter: Meter, network: Network) -> bool:
    state, busy = meter.state, False
    for index in network.used[: network.state.links_used]:
        link = network.links[index]
        if link.bin_bytes > _ROUNDING_BYTES:
            row = meter.rows[state.rows]
            row.link, row.bin, row.wire_bytes = index, state.bin, link.bin_bytes
            state.rows += 1
        link.bin_bytes = link.load * state.bin_ns
        busy |= link.sending > 0
    return busy


def take_rows(meter: Meter) -> Records:
    state = meter.state
    rows = meter.rows[: state["rows"]].copy()
    state["rows"], state["rows_taken"] = 0, state["rows_taken"] + len(rows)
    if state["rows_taken"] > MOST_ROWS:
        raise InputError(
            f"Link use in bins of {state['bin_ns']:,} ns takes over {MOST_ROWS:,} rows. "
            "Choose longer bins."
        )
    return rows


def link_use(meter: Meter, network: Network, taken: list[Records]) -> LinkUse:
    """The rows that were taken during the run, and those of its last bin."""
    rows, last = np.concatenate(taken), network.links["bin_bytes"]
    link = np.flatnonzero(last > _ROUNDING_BYTES)
    return LinkUse(
        np.append(rows["link"], link),
        np.append(rows["bin"], np.full(len(link), meter.state["bin"])),
        np.append(rows["wire_bytes"], last[link]),
    )
