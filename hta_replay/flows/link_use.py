"""What each link carried: in all, and over time."""

import math

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats
from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.framing import link_speeds
from hta_replay.engine.plan import LinkUse, Schedule
from hta_replay.errors import InputError
from hta_replay.fabric.model import Fabric

_USUAL_BINS = 200
_USUAL_ROWS = 1_000_000
_MOST_ROWS = 20_000_000


def link_capacity(fabric: Fabric, conf: NetworkConf) -> Floats:
    """In bytes per ns. A little above the stated speed, as ns-3 rounds packet times down."""
    speeds = link_speeds(fabric, conf)
    return np.where((speeds.packet_ns > 0) | speeds.is_trunk, speeds.capacity, fabric.bytes_per_ns)


def link_totals(schedule: Schedule, fabric: Fabric, capacity: Floats) -> pd.DataFrame:
    """The links that carried anything, the busiest first."""
    links = pd.DataFrame(
        {
            "from_node": fabric.link_from,
            "to_node": fabric.link_to,
            "gbit": fabric.bits_per_s / 1e9,
            "wire_bytes": np.rint(schedule.link_bytes).astype(np.int64),
            **(schedule.congestion._asdict() if schedule.congestion else {}),
        }
    )
    makespan_ns = schedule.end_ns.max(initial=1)
    links.insert(4, "utilization", schedule.link_bytes / capacity / makespan_ns)
    used = links[(links.iloc[:, 3:] > 0).any(axis=1)]
    return used.sort_values("utilization", ascending=False, kind="stable", ignore_index=True)


def choose_bin_ns(trial: Schedule, asked_ns: int | None) -> int:
    """From a run that did not count over time, which tells how long and wide the table gets."""
    span_ns, links = int(trial.end_ns.max()), max(1, int(np.count_nonzero(trial.link_bytes)))
    if asked_ns is None:
        return _round_up(span_ns / np.clip(_USUAL_ROWS // links, 1, _USUAL_BINS))
    if (rows := links * (span_ns // asked_ns)) > _MOST_ROWS:
        raise InputError(
            f"Link use in bins of {asked_ns:,} ns could take {rows:,} rows, and the limit is "
            f"{_MOST_ROWS:,}. Take --bin-ns {_round_up(span_ns * links / _MOST_ROWS)} or more."
        )
    return asked_ns


def _round_up(value: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power = int(10 ** math.floor(math.log10(max(value, 1))))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= value)


def use_over_time(use: LinkUse, fabric: Fabric, capacity: Floats, bin_ns: int) -> pd.DataFrame:
    order = np.lexsort((use.link, use.bin))
    link, bin_, wire_bytes = use.link[order], use.bin[order].astype(np.int64), use.wire_bytes[order]
    return pd.DataFrame(
        {
            "start_ns": bin_ * bin_ns,
            "end_ns": (bin_ + 1) * bin_ns,
            "from_node": fabric.link_from[link],
            "to_node": fabric.link_to[link],
            "wire_bytes": wire_bytes,
            "utilization": wire_bytes / capacity[link] / bin_ns,
        }
    )
