"""Each rank's expert compute, under what it had to spare against each layer's busiest rank."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import canvas


def draw(frame: pd.DataFrame) -> Figure:
    ranks = frame[["expert_us", "spare_us"]].groupby(canvas.rank_names(frame), sort=False).sum()
    more = ranks["spare_us"].sum() / (ranks["expert_us"].sum() or 1)
    figure = canvas.new_figure(
        f"Expert load: a layer's busiest rank does {more:.0%} more than the mean"
    )
    axes = figure.subplots()
    unit, size = canvas.time_unit(ranks.sum(axis=1).max())
    own, spare, places = ranks["expert_us"] / size, ranks["spare_us"] / size, range(len(ranks))
    axes.bar(places, own, color=canvas.BLUE, label="its experts")
    axes.bar(places, spare, bottom=own, color=canvas.GREY, label="less than the\nbusiest rank")
    canvas.name_places(axes.xaxis, ranks.index)
    axes.set(xlabel=canvas.rank_title(frame), ylabel=f"compute, summed over layers ({unit})")
    figure.legend(loc="outside right center", frameon=False, reverse=True)
    canvas.tidy(axes, "y")
    return figure
