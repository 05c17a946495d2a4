"""The fullest launch queues: their mean and longest length, or their length over time."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas

_MOST_LINES = 8


def draw(frame: pd.DataFrame) -> Figure:
    if "length" in frame:
        return _over_time(frame)
    every = frame.groupby("stream").agg(mean=("mean_length", "mean"), most=("max_length", "max"))
    top = every.nlargest(bars.MOST_NAMES, "mean")
    title = f"Launched work that waits to start{bars.longest_of(len(top), len(every))} "
    figure = bars.named_figure(title + "queues" * (len(top) < len(every)), len(top))
    axes = figure.subplots()
    axes.barh(range(len(top)), top["most"], color=canvas.GREY, label="longest")
    axes.barh(range(len(top)), top["mean"], 0.5, color=canvas.BLUE, label="mean")
    axes.set_xlabel("kernels and copies in the queue")
    bars.name_rows(axes, [f"stream {number}" for number in top.index])
    bars.legend(figure)
    return figure


def _over_time(frame: pd.DataFrame) -> Figure:
    queues = frame.groupby([canvas.rank_names(frame), "device", "stream"], sort=False)
    top = queues["length"].max().nlargest(_MOST_LINES)
    which = bars.longest_of(len(top), queues.ngroups)
    figure = canvas.new_figure(f"Launch queues over time{which}")
    axes = figure.subplots()
    unit, size = canvas.time_unit(frame["start_us"].max())
    for rank, device, stream in sorted(top.index):
        own, name = queues.get_group((rank, device, stream)), f"rank {rank}, stream {stream}"
        axes.step(own["start_us"] / size, own["length"], where="post", lw=1, label=name)
    axes.set(xlabel=f"time ({unit})", ylabel="kernels and copies in the queue", ylim=(0, None))
    canvas.tidy(axes, "y")
    bars.legend(figure)
    return figure
