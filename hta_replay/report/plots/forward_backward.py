"""The phases of training on the host and on the device, by rank or by step."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas

_COLOURS = {
    "data_loading": bars.PURPLE,
    "forward": bars.SKY,
    "backward": canvas.BLUE,
    "optimizer": bars.GREEN,
    "other": canvas.GREY,
    "unknown": bars.SLATE,
}


def draw(frame: pd.DataFrame) -> Figure:
    sides = {"host_us": "on the host", "device_us": "on the device, summed over streams"}
    if not frame["device_us"].any():
        del sides["device_us"]
    figure = canvas.new_figure("Time by phase of training")
    panels = figure.subplots(1, len(sides), squeeze=False)[0]
    for axes, (column, title) in zip(panels, sides.items(), strict=True):
        bars.stack_times(axes, bars.along(frame, bars.split(frame, "phase", column)), _COLOURS)
        axes.set_title(title, size=10)
        axes.locator_params(axis="x", nbins=8)
    bars.legend(figure, reverse=True)
    return figure
