"""The analyses that `show` and `plot` know. Each is imported when it is asked for."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from hta_replay.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Analysis(NamedTuple):
    """Its plot is `plots/<name>.py`. `show` offers the options that the function has keywords for.

    A frame's `attrs["assumptions"]`, if it has any, are printed with it.
    """

    name: str
    home: str  # the function's module; or "module:function", if it has another name
    about: str  # at most 56 characters
    # Columns that it always has, and no other analysis has all of. A narrow screen keeps them
    # first, in this order, after `run`, `rank` and `step`.
    columns: str

    @property
    def function(self) -> Callable[..., "pd.DataFrame"]:
        module, _, name = self.home.partition(":")
        found: Callable[..., pd.DataFrame]
        found = getattr(import_module(f"hta_replay.{module}"), name or self.name)
        return found


_ANALYSES = [
    Analysis("iteration_times", "analysis.steps", "how long each step took", "step duration_us"),
]
CATALOGUE = {analysis.name: analysis for analysis in _ANALYSES}


def plot(frame: "pd.DataFrame", analysis: str | None = None) -> "Figure":
    """The picture of an analysis's result, or of some of its rows.

    The columns tell which analysis it is, unless `analysis` names it.
    """
    if not hasattr(frame, "columns"):
        raise InputError(f"plot takes the DataFrame of an analysis, not a {type(frame).__name__}.")
    fitting = [each for each in _ANALYSES if set(each.columns.split()) <= set(frame.columns)]
    named = [each for each in fitting if not analysis or each.name == analysis.replace("-", "_")]
    if not named:
        raise InputError(
            f"The frame lacks the columns of {analysis or 'every analysis'}. "
            f"Pass the result of one of {', '.join(CATALOGUE)}, with all its columns."
        )
    if frame.empty:
        raise InputError("There are no rows to plot.")
    name = max(named, key=lambda each: len(each.columns.split())).name
    figure: Figure = import_module(f"hta_replay.report.plots.{name}").draw(frame)
    return figure
