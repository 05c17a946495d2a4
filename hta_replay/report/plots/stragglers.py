"""How late each rank comes to collectives and how long it waits; or its lateness in each step."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import bars, canvas

_MOST_NAMED = 6


def draw(frame: pd.DataFrame) -> Figure:
    if "step" in frame and frame["step"].nunique() > 1:
        return _by_step(frame)
    frame = frame.drop(columns="step", errors="ignore")
    figure = canvas.new_figure(_verdict(frame))
    times = bars.along(frame, frame[["late_us", "wait_us"]])
    late, waits = figure.subplots(2, sharex=True)
    bars.stack_times(late, times, {"late_us": bars.RED})
    bars.stack_times(waits, times, {"wait_us": canvas.ORANGE})
    late.set_title("arrives after the median rank, summed over collectives", size=10, loc="left")
    waits.set_title("waits for the last rank", size=10, loc="left")
    late.set_xlabel("")
    return figure


def _verdict(frame: pd.DataFrame) -> str:
    if "straggler" not in frame:
        return "Arrivals at collectives"
    names = canvas.rank_names(frame)[frame["straggler"]].tolist()
    listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    return f"Stragglers: {canvas.rank_title(frame)} {listed}" if names else "No rank is a straggler"


def _by_step(frame: pd.DataFrame) -> Figure:
    ranks = canvas.rank_names(frame)
    late = frame["late_us"].groupby([ranks, frame["step"]]).sum().unstack().reindex(ranks.unique())
    figure = canvas.new_figure("How long after the median rank each came to collectives")
    axes = figure.subplots()
    unit, size = canvas.time_unit(late.max().max())
    image = axes.imshow(late / size, cmap="Reds", vmin=0, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label=f"summed over the step's collectives ({unit})")
    canvas.name_places(axes.xaxis, late.columns)
    canvas.name_places(axes.yaxis, late.index)
    axes.set(xlabel="step", ylabel=canvas.rank_title(frame))
    return figure
