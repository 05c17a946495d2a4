"""Each rank's waiting, by where it waited."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import canvas

_PLACES = {
    "combine_us": ("at combine\n(unequal experts)", canvas.BLUE),
    "dispatch_us": ("at dispatch\n(unequal attention)", canvas.ORANGE),
    "sync_us": ("at the sync\nbefore a pass", canvas.GREY),
}


def draw(frame: pd.DataFrame) -> Figure:
    ranks = frame[list(_PLACES)].groupby(canvas.rank_names(frame), sort=False).sum()
    figure = canvas.new_figure("How long data-parallel ranks wait for each other")
    axes = figure.subplots()
    unit, size = canvas.time_unit(ranks.sum(axis=1).max())
    below = (ranks.cumsum(axis=1) - ranks) / size
    for column, (label, colour) in _PLACES.items():
        axes.bar(
            range(len(ranks)), ranks[column] / size, bottom=below[column], color=colour, label=label
        )
    canvas.name_places(axes.xaxis, ranks.index)
    axes.set(xlabel=canvas.rank_title(frame), ylabel=f"waiting ({unit})")
    axes.set_ylim(0, 1.05 * ranks.sum(axis=1).max() / size or 1)
    figure.legend(loc="outside right center", frameon=False, reverse=True)
    canvas.tidy(axes, "y")
    return figure
