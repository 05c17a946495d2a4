"""Compute, exposed communication, memory and idle, stacked by rank or by step."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas

_COLOURS = {
    "compute_us": canvas.BLUE,
    "exposed_comm_us": canvas.ORANGE,
    "memory_us": bars.GREEN,
    "idle_us": canvas.GREY,
}


def draw(frame: pd.DataFrame) -> Figure:
    times = frame[list(_COLOURS)]
    shares = times.sum() / (frame["span_us"].sum() or 1)
    whose = "host" if "basis" in frame and (frame["basis"] == "host").all() else "device"
    figure = canvas.new_figure(
        f"The {whose}'s time: {shares['compute_us']:.0%} compute, "
        f"{shares['exposed_comm_us']:.0%} exposed communication, {shares['idle_us']:.0%} idle"
    )
    bars.stack_times(figure.subplots(), bars.along(frame, times), _COLOURS)
    bars.legend(figure, reverse=True)
    return figure
