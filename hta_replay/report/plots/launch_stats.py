"""Host and device time by launch call; or the spread of single launches."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas

_LEAST_US = 0.1  # a logarithmic axis has no zero


def draw(frame: pd.DataFrame) -> Figure:
    if "delay_us" in frame:
        return _each_launch(frame)
    count, mean = canvas.shares(frame)
    every = frame.groupby("call")[["host_us", "device_us", "launches"]].sum() / count
    top = every.nlargest(bars.MOST_NAMES, "host_us")
    figure = bars.named_figure("Launch calls: their time on the host, and their work's", len(top))
    axes = figure.subplots()
    bars.pair_times(axes, top, mean)
    calls = top["launches"].items()
    bars.name_rows(axes, [f"{canvas.plain(str(name))}\n{bars.times(n)}" for name, n in calls])
    bars.legend(figure)
    return figure


def _each_launch(frame: pd.DataFrame) -> Figure:
    short = (frame["device_us"] < frame["host_us"]).mean()
    figure = canvas.new_figure(
        f"{short:.0%} of {len(frame):,} launches take longer on the host than on the device"
    )
    cost, waits = figure.subplots(1, 2)
    times = frame[["host_us", "device_us", "delay_us", "latency_us"]].clip(lower=_LEAST_US)
    dots = {"ms": 3, "mew": 0, "alpha": 0.4, "rasterized": True}
    cost.loglog(times["host_us"], times["device_us"], "o", color=canvas.BLUE, **dots)
    ends = [times["host_us"].min() / 2, times["host_us"].max() * 2]
    cost.plot(ends, ends, "--", color=bars.SLATE, lw=1, label="equal times")
    cost.set(xlabel="the call on the host (us)", ylabel="its work on the device (us)")
    bins = np.geomspace(_LEAST_US, 2 * times["delay_us"].max(), 50).tolist()
    waits.hist(times["delay_us"], bins, color=canvas.GREY, label="delay")
    waits.hist(times["latency_us"], bins, histtype="step", color=bars.RED, label="latency")
    waits.set(xscale="log", xlabel="from the call's end to the start (us)", ylabel="launches")
    for axes in cost, waits:
        axes.legend(frameon=False)
        canvas.tidy(axes, "y")
    return figure
