"""The operators and shapes with the most device time."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import canvas

_MOST_BARS = 15


def draw(frame: pd.DataFrame) -> Figure:
    count, mean = canvas.shares(frame)
    dims = frame["input_dims"].fillna("").astype("str").str.replace(r"(,\[\])+\]$", "]", regex=True)
    every = frame["device_us"].groupby([frame["operator"], dims]).sum() / count
    longest = every.nlargest(_MOST_BARS)
    title = f"Device time by operator and shapes: the longest {len(longest)} of {len(every):,}"
    figure = canvas.new_figure(title, 1.6 + 0.36 * len(longest))
    axes = figure.subplots()
    unit, size = canvas.time_unit(longest.max())
    bars = axes.barh(range(len(longest)), longest / size, color=canvas.BLUE)
    axes.bar_label(bars, [f"{us / (every.sum() or 1):.1%}" for us in longest], padding=3, size=8)
    labels = [f"{canvas.plain(name)}\n{canvas.plain(dims)}".strip() for name, dims in longest.index]
    axes.set_yticks(range(len(longest)), labels, size=8)
    axes.set(xlabel=f"device time ({unit}){mean}", ylim=(len(longest) - 0.4, -0.6))
    axes.margins(x=0.1)
    canvas.tidy(axes, "x")
    return figure
