"""How fast each rank sends at each moment, with transfers sharing its ports as in the replay."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats, Ints
from hta_replay.predict.network.ports import measured_service
from hta_replay.predict.network.prices import SCOPE_NAMES

_DECIMALS = 6  # of GB/s; sums of steps up and down leave less than this over


def link_use(transfers: pd.DataFrame, port: Ints, width: Floats) -> pd.DataFrame:
    """`Traffic.link_use`. `port` and `width` are by transfer."""
    sends = ((transfers["flows"] > 0) & (transfers["end_ns"] > transfers["sending_ns"])).to_numpy()
    transfers, port, width = transfers[sends], port[sends], width[sends]
    start, end = transfers["sending_ns"].to_numpy(), transfers["end_ns"].to_numpy()
    service, busy_period = measured_service(port, start, end, width)
    # Real sharing is not even, so calls alike that overlap get one rate, as in the calibration.
    sent = transfers[[f"{name}_bytes" for name in SCOPE_NAMES]].assign(service=service)
    sums = sent.groupby([busy_period, transfers["family"].to_numpy()]).transform("sum")

    times, change = np.append(end, start), np.repeat([-1, 1], len(port))
    order = np.lexsort((times, np.tile(port, 2)))
    own = np.tile(np.arange(len(port)), 2)[order]
    active = np.cumsum(change[order])  # each port's changes sum to 0
    speed = np.minimum(width[own] / np.maximum(active, 1), 1) * (active > 0)
    moments = {"process": transfers["process"].to_numpy()[own], "time_ns": times[order]}
    steps = []
    for name in SCOPE_NAMES:
        alone = (sums[f"{name}_bytes"] / sums["service"]).to_numpy()
        rate = speed * np.cumsum(change[order] * alone[own])
        steps.append(pd.DataFrame(moments | {"link": name, "step": np.diff(rate, prepend=0)}))
    return _levels(pd.concat(steps))


def _levels(steps: pd.DataFrame) -> pd.DataFrame:
    """Sum a rank's ports, and keep the moments at which the sum changes."""
    track = ["process", "link"]
    level = steps.groupby([*track, "time_ns"])["step"].sum().groupby(track).cumsum()
    level = level.round(_DECIMALS).abs()
    changes = level != level.groupby(track).shift(fill_value=0)
    return level[changes].rename("bytes_per_ns").reset_index()
