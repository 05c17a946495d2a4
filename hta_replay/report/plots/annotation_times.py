"""The annotations with the most time, on the host and on the device."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas


def draw(frame: pd.DataFrame) -> Figure:
    count, mean = canvas.shares(frame)
    every = frame.groupby("name")[["host_us", "device_us"]].sum() / count
    top = every.loc[every.max(axis=1).nlargest(bars.MOST_NAMES).index]
    title = f"Time by annotation{bars.longest_of(len(top), len(every))}"
    figure = bars.named_figure(title, len(top))
    axes = figure.subplots()
    bars.pair_times(axes, top, mean)
    bars.name_rows(axes, [canvas.plain(name, 52) for name in top.index])
    bars.legend(figure)
    return figure
