"""The timeline of a typical step, as lanes with a bounded number of marks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from hta_replay.analysis.diff_steps import Basis, parents, windows_of, work_of
from hta_replay.arrays import Ints
from hta_replay.collectives.match import Collectives
from hta_replay.report.html.render import left_out, shortened
from hta_replay.report.text import kernel_name
from hta_replay.trace.kinds import Kind
from hta_replay.trace.links import device_work
from hta_replay.trace.model import ProcessEvents

_MOST_RANKS = 8
_MOST_COLUMNS = 1500
_MOST_NAMES = 400
_NAME_LENGTH = 120
_MOST_STAGGER = 3  # steps; ranks that are further apart have no common clock
_OTHER_NAME = "(a rarer name)"


class Lane(NamedTuple):
    rank: int
    style: str
    marks: pd.DataFrame  # `left` and `width` in percent, `us`, `name`, and the `count` of events


class Timeline(NamedTuple):
    title: str
    ticks: Sequence[tuple[float, str]]
    lanes: Sequence[Lane]
    names: Sequence[str]
    notes: Sequence[str]


def timeline_of(
    run: Collectives, parts: pd.DataFrame, basis: Basis, blamed: Sequence[int], most_marks: int
) -> Timeline:
    """`parts` has the run's steps, and `blamed` the ranks that must be among those shown."""
    step = _typical_step(parts)
    own = parts[parts["step"] == step].drop_duplicates("process").set_index("process")
    chosen = _telling_processes(own, blamed)
    shown = [events for events in run.processes if events.index in chosen]
    origins, length, aligned = _frame(run, shown, basis, step)
    found = [
        (events, origin, style, rows)
        for events, origin in zip(shown, origins, strict=True)
        for style, rows in _lane_rows(events, origin, origin + length)
        if len(rows)
    ]
    columns = min(_MOST_COLUMNS, most_marks // (2 * max(len(found), 1)))
    lanes = [
        Lane(events.process.rank, style, _marks(events, rows, origin, length, columns))
        for events, origin, style, rows in found
    ]
    notes = left_out(len(shown), len(own), "rank", "most telling")
    if not aligned:
        notes.append("The ranks recorded this at different times, so each starts at 0.")
    if any((lane.marks["count"] > 1).any() for lane in lanes):
        notes.append("Short events that lie close together are drawn as one.")
    title = "The whole span" if basis == "span" else f"Step {step}"
    return Timeline(title, _ticks(length), *_with_names(lanes, shown[0].names), notes)


def _typical_step(parts: pd.DataFrame) -> int:
    """Of the steps that most ranks have, the one nearest the median."""
    steps = parts.groupby("step")["duration"].agg(["size", "median"])
    durations = steps["median"][steps["size"] == steps["size"].max()]
    return int((durations - parts["duration"].median()).abs().idxmin())


def _telling_processes(own: pd.DataFrame, blamed: Sequence[int]) -> list[int]:
    extremes = [own["compute"].idxmax(), own["compute"].idxmin(), own["idle"].idxmax()]
    evenly = own.index[np.linspace(0, len(own) - 1, _MOST_RANKS).astype(int)]
    ordered = [*own.index[own["rank"].isin(blamed)], *extremes, *evenly]
    return list(dict.fromkeys(ordered))[:_MOST_RANKS]


def _frame(
    run: Collectives, shown: Sequence[ProcessEvents], basis: Basis, step: int
) -> tuple[Ints, int, bool]:
    """Where the picture begins on each rank's own clock, its length, and if those are one time."""
    windows = [windows_of(events, basis) for events in shown]
    begin, end = np.array(
        [(w.begin[n], w.end[n]) for w in windows for n in [np.argmax(w.number == step)]]
    ).T
    ahead = np.array([run.clock_offsets_ns[events.index] for events in shown])
    first, last, longest = (begin - ahead).min(), (end - ahead).max(), (end - begin).max()
    if last - first > _MOST_STAGGER * longest:
        return begin, max(int(longest), 1), False
    return first + ahead, max(int(last - first), 1), True


def _lane_rows(events: ProcessEvents, begin: int, end: int) -> Iterator[tuple[str, Ints]]:
    def inside(rows: Ints) -> Ints:
        return rows[(events.start[rows] < end) & (events.end(rows) > begin)]

    on_host = inside(events.of_kind(Kind.OPERATOR, Kind.API_CALL))
    outermost = on_host[parents(events, on_host) < 0]
    work = work_of(events)
    if len(device_work(events)):
        yield "host", outermost
        yield "compute", inside(work.compute)
    else:
        yield "compute", outermost
    yield "comm", inside(work.comm)
    yield "memory", inside(events.of_kind(Kind.MEMORY))


def _marks(
    events: ProcessEvents, rows: Ints, origin: int, length: int, columns: int
) -> pd.DataFrame:
    """The longest events each have a mark. The others share one a column, as wide as their sum."""
    start, end = (np.clip(t - origin, 0, length) for t in (events.start[rows], events.end(rows)))
    times = {"left": 100 * start / length, "width": 100 * (end - start) / length}
    each = pd.DataFrame(times | {"us": events.duration[rows] / 1000, "name": events.name[rows]})
    each["end"] = 100 * end / length
    each = each.sort_values("width", ascending=False, kind="stable", ignore_index=True)
    alone = each.index < (len(each) if len(each) <= 2 * columns else columns)
    shared = np.where(alone, -1 - each.index, (each["left"] * columns / 100).astype(int))
    marks = each.groupby(shared, sort=False).agg(
        left=("left", "min"),
        end=("end", "max"),
        width=("width", "sum"),
        us=("us", "sum"),
        name=("name", "first"),
        count=("name", "size"),
    )
    return marks.assign(width=np.minimum(marks["width"], marks["end"] - marks["left"]))


def _with_names(lanes: Sequence[Lane], names: pd.Index) -> tuple[list[Lane], list[str]]:
    """Each name is stored once, and marks have its place in the list."""
    if not lanes:
        return [], []
    widths = pd.concat([lane.marks for lane in lanes]).groupby("name")["width"].sum()
    kept = widths.nlargest(_MOST_NAMES).index
    texts = [shortened(kernel_name(name), _NAME_LENGTH) for name in names[kept]]
    return [
        lane._replace(marks=lane.marks.assign(name=kept.get_indexer(lane.marks["name"]) + 1))
        for lane in lanes
    ], [_OTHER_NAME, *texts]


def _ticks(length_ns: int) -> list[tuple[float, str]]:
    unit, size = next(
        each for each in (("s", 1e9), ("ms", 1e6), ("us", 1e3), ("ns", 1)) if length_ns >= each[1]
    )
    length = length_ns / size
    values = MaxNLocator(10, steps=[1, 2, 5, 10]).tick_values(0, length)
    return [(100 * v / length, f"{v:g} {unit}") for v in values if v < 0.95 * length]
