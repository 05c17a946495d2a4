"""Idle time by cause: for each stream, or for each step where the frame has steps."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas

_COLOURS = {
    "host": bars.PURPLE,
    "host_sync": bars.RED,
    "launch": bars.GREEN,
    "kernel_gap": canvas.BLUE,
    "other_stream": canvas.ORANGE,
    "unknown": bars.SLATE,
    "unused": canvas.GREY,
}


def draw(frame: pd.DataFrame) -> Figure:
    times = bars.split(frame, "cause", "idle_us")
    if "step" in frame and frame["step"].nunique() > 1:
        figure = canvas.new_figure("Idle time by cause, summed over streams, without unused time")
        steps = bars.along(frame, times).drop(columns="unused", errors="ignore")
        bars.stack_times(figure.subplots(), steps, _COLOURS)
        bars.legend(figure, reverse=True)
        return figure
    # The same stream can have another number on another rank.
    ranks = canvas.rank_names(frame).groupby(frame["stream"]).nunique()
    every = times.groupby(frame["stream"]).sum().div(ranks, axis=0)
    held_up = every.drop(columns="unused", errors="ignore").sum(axis=1)
    top = every.loc[held_up.nlargest(bars.MOST_NAMES).index]
    title = f"Idle time by stream and cause{bars.longest_of(len(top), len(every))}"
    figure = bars.named_figure(title, max(len(top), 3))
    axes = figure.subplots()
    unit, size = canvas.time_unit(top.sum(axis=1).max())
    bars.stack_rows(axes, top / size, _COLOURS)
    axes.set_xlabel(
        f"time ({unit})" + ", mean of the ranks that have the stream" * bool(ranks.max() > 1)
    )
    bars.name_rows(axes, [f"stream {number}" for number in top.index])
    bars.legend(figure)
    return figure
