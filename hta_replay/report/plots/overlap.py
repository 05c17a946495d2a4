"""Hidden and exposed communication, by rank or by step, and how much of it is waiting."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas

_COLOURS = {"hidden_us": canvas.BLUE, "exposed_us": canvas.ORANGE}


def draw(frame: pd.DataFrame) -> Figure:
    title = "There is no communication"
    if total := frame["comm_us"].sum():
        title = f"Compute hides {frame['hidden_us'].sum() / total:.0%} of the communication"
    figure = canvas.new_figure(title)
    axes = figure.subplots()
    times = bars.along(frame, frame[[*_COLOURS, "waiting_us"]])
    size = bars.stack_times(axes, times, _COLOURS)
    if frame["waiting_us"].notna().all():
        waiting, label = times["waiting_us"] / size, "of both, waiting\nfor other ranks"
        axes.plot(range(len(times)), waiting, "D", color="black", ms=4, label=label)
    bars.legend(figure, reverse=True)
    return figure
