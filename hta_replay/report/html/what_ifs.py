"""The standard what-ifs that a trace can answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hta_replay.collectives.match import Collectives
from hta_replay.errors import InputError
from hta_replay.predict.job import prepare
from hta_replay.predict.what_if import WhatIf
from hta_replay.report.html.render import Cell, Table, label, time_cell
from hta_replay.report.prediction import summarize_what_if
from hta_replay.report.summary import Summary
from hta_replay.report.text import duration
from hta_replay.trace.model import Trace

_MORE_RANKS = (2, 8)


class Question(NamedTuple):
    title: str
    option: str
    what_if: WhatIf


class WhatIfs(NamedTuple):
    table: Table
    assumptions: dict[str, list[str]]  # by the title of the row that they are for
    refused: dict[str, str]  # the reason, and the titles that it holds for


def what_ifs_of(
    trace: Trace, runs: Sequence[Collectives], summary: Summary, on_device: bool
) -> WhatIfs:
    """`on_device` compares device steps, for a host that does not wait for its kernels."""
    jobs, answers = prepare(runs), {}
    refused: dict[str, str] = {}
    for title, option, what_if in _questions(runs, summary):
        try:
            answers[title, option], _ = summarize_what_if(trace, summary["ranks"], jobs, what_if)
        except InputError as error:
            refused[str(error)] = ", ".join(filter(None, (refused.get(str(error)), title)))
    longest_us = max((answer["predicted_high_us"] for answer in answers.values()), default=0)
    figure = "device_step" if on_device else "step"
    rows = [_row(*key, answer, figure, longest_us) for key, answer in answers.items()]
    headers = ("what if", "", "predicted", "change", "range", "option of replay")
    stated = {
        title: [*answer["assumptions"], *_added(answer["warnings"], summary["warnings"])]
        for (title, _), answer in answers.items()
    }
    if answers:
        measured_us = next(iter(answers.values()))[f"measured_{figure}_us"]
        bar = _bar("idle", measured_us, max(longest_us, measured_us))
        rows.insert(0, [label("As measured"), bar, time_cell(measured_us), Cell(), Cell(), Cell()])
    return WhatIfs(Table(headers, rows), _common_first(stated), refused)


def _questions(runs: Sequence[Collectives], summary: Summary) -> Iterator[Question]:
    if summary["collectives"]:
        yield Question("Links half as fast", "--bandwidth 0.5x", WhatIf(bandwidth=0.5))
        yield Question("Links twice as fast", "--bandwidth 2x", WhatIf(bandwidth=2))
    if summary["kernels"]:
        halved = WhatIf(scale={"kernel:": 0.5})
        yield Question("All kernels twice as fast", "--scale kernel:=0.5", halved)
        graphs = WhatIf(no_launch_overhead=True)
        yield Question("No launch overhead", "--no-launch-overhead", graphs)
    yield Question("Host operators twice as fast", "--scale op:=0.5", WhatIf(scale={"op:": 0.5}))
    if summary["collectives"]:
        yield Question("No stragglers", "--no-stragglers", WhatIf(no_stragglers=True))
        for size in (factor * max(run.world_size for run in runs) for factor in _MORE_RANKS):
            title = f"{size:,} ranks, each with the same batch"
            yield Question(title, f"--world-size {size}", WhatIf(world_size=size))


def _row(title: str, option: str, answer: Summary, figure: str, longest_us: float) -> list[Cell]:
    before, after = answer[f"measured_{figure}_us"], answer[f"predicted_{figure}_us"]
    low, high = answer["predicted_low_us"], answer["predicted_high_us"]
    change_pct = round(100 * (after / before - 1), 1) + 0 if before else 0.0
    style = "" if abs(change_pct) < 1 else "worse" if change_pct > 0 else "better"
    return [
        label(title),
        _bar("compute", after, max(longest_us, before)),
        time_cell(after),
        Cell(f"{change_pct:+.1f}%", change_pct, style=style),
        Cell(f"{duration(low)} to {duration(high)}", low),
        Cell(option, style="code"),
    ]


def _bar(style: str, microseconds: float, full_width_us: float) -> Cell:
    return Cell(key=microseconds, bar=[(style, 100 * microseconds / (full_width_us or 1))])


def _added(warnings: Sequence[str], known: Sequence[str]) -> list[str]:
    return [warning for warning in warnings if warning not in known]


def _common_first(stated: dict[str, list[str]]) -> dict[str, list[str]]:
    counts = Counter(text for texts in stated.values() for text in dict.fromkeys(texts))
    common = [text for text, count in counts.items() if count == len(stated)]
    own = {title: [t for t in texts if t not in common] for title, texts in stated.items()}
    return {title: texts for title, texts in ({"All rows": common} | own).items() if texts}
