"""Peak memory on each kind of device: by rank, or by step where the frame has steps."""

import pandas as pd
from matplotlib.figure import Figure

from hta_replay.report.plots import canvas

_MOST_PANELS = 3


def draw(frame: pd.DataFrame) -> Figure:
    by_step = "step" in frame
    along = frame["step"] if by_step else canvas.rank_names(frame)
    device = frame["device"].str.partition(":")[0]
    kinds = sorted(device.unique(), key=lambda kind: kind == "cpu")[:_MOST_PANELS]
    title = "Peak memory" + ", the highest of any rank" * (by_step and frame["rank"].nunique() > 1)
    figure = canvas.new_figure(title, 2 + 2.2 * len(kinds))
    for axes, kind in zip(figure.subplots(len(kinds), squeeze=False)[:, 0], kinds, strict=True):
        own = frame.loc[device == kind, ["reserved_bytes", "allocated_bytes"]].astype(float)
        peaks = own.groupby(along[device == kind], sort=by_step).max()
        unit, size = canvas.size_unit(peaks.max().max())
        for name, color, width in ("reserved", canvas.GREY, 0.8), ("allocated", canvas.BLUE, 0.6):
            if (values := peaks[f"{name}_bytes"]).notna().any():
                axes.bar(range(len(peaks)), values / size, width, color=color, label=name)
        canvas.name_places(axes.xaxis, peaks.index)
        axes.set(ylabel=f"{canvas.plain(kind)} ({unit})", xlim=(-1, len(peaks)))
        axes.set_xlabel("step" if by_step else canvas.rank_title(frame))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        canvas.tidy(axes, "y")
    return figure
