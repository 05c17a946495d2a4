"""The drop-in beside HTA's recorded answers, with the cause of each difference.

The exit status is 1 if a difference has no known cause.
"""

import argparse
import gzip
import json
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import combinations
from pathlib import Path

import orjson
import pandas as pd

from benchmarks.harness import SHARED, print_table, shared
from benchmarks.hta_flaws import ALL_REDUCE, DISGUISED, FLAWS
from benchmarks.hta_tables import TABLES, differing, remaining_causes
from hta_replay import TraceWarning
from hta_replay.compat import TraceAnalysis

UNTIED = "not reproduced"
_SUMMARY = ["count", "sum", "min", "median", "mean", "max"]


class Case:
    def __init__(self, data: Path, name: str, scratch: Path) -> None:
        self.folder = next(data.glob(f"traces/*/{name}"))
        self.recorded = data / "hta-reference" / name
        self.scratch = scratch
        self._loaded: dict[frozenset[str], TraceAnalysis] = {}
        self._applied: dict[str, bool] = {}
        self.lost_us = 0

    def tables(self) -> list[str]:
        return [table for table in TABLES if self._file(table).exists()]

    def reference(self, table: str) -> pd.DataFrame:
        return pd.read_csv(self._file(table))

    def _file(self, table: str) -> Path:
        return self.recorded / f"{TABLES[table][0]}.csv"

    def load(self, flaws: Collection[str] = ()) -> TraceAnalysis:
        key = frozenset(flaws)
        if key not in self._loaded:
            folder = self._edited(key) if key else self.folder
            self._loaded[key] = TraceAnalysis(trace_dir=folder)
        return self._loaded[key]

    def _edited(self, flaws: Collection[str]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for path in self.folder.glob("*.gz"):
            content, events = _read(path)
            recorded = len(events)
            for name in filter(flaws.__contains__, FLAWS):
                FLAWS[name].edit(events)
            content["traceEvents"] += events[recorded:]
            (folder / path.stem).write_bytes(orjson.dumps(content))
        return folder

    def flaws(self, table: str) -> list[str]:
        """Those that bear on this table and find something to change in this trace."""
        if not self._applied:
            self._applied = dict.fromkeys(FLAWS, False)
            for path in self.folder.glob("*.gz"):
                _, events = _read(path)
                for name, flaw in FLAWS.items():
                    copies = [event | {"args": dict(event["args"])} for event in events]
                    self._applied[name] |= bool(flaw.edit(copies))
                    self.lost_us += sum("stream" in e["args"] for e in copies if e.get("lost"))
        bearing = (name for name, flaw in FLAWS.items() if table in (flaw.tables or TABLES))
        return [name for name in bearing if self._applied[name]]

    def answer(self, table: str, flaws: Collection[str] = ()) -> pd.DataFrame:
        return _answer(self.load(flaws), table, self.reference(table))

    def causes(self, table: str) -> list[str]:
        """The fewest errors that make the answer HTA's; none if it is, `UNTIED` if none do."""
        theirs = self.reference(table)
        if not differing(theirs, self.answer(table), table):
            return []
        flaws = self.flaws(table)
        choices = [list(c) for size in range(len(flaws) + 1) for c in combinations(flaws, size)]
        answers = []
        for choice in choices:
            ours = self.answer(table, choice)
            if not differing(theirs, ours, table):
                return choice
            answers.append((choice, ours))
        for choice, ours in answers:
            if rest := remaining_causes(table, theirs, ours, self.load(choice), self.lost_us):
                return [*choice, *rest]
        return [UNTIED]


def _read(path: Path) -> tuple[dict, list[dict]]:
    content = json.loads(gzip.decompress(path.read_bytes()))
    events = [e for e in content["traceEvents"] if e.get("ph") == "X"]
    for event in events:
        event |= {"args": event.get("args") or {}, "first": event is content["traceEvents"][0]}
    return content, events


def _answer(t: TraceAnalysis, table: str, theirs: pd.DataFrame) -> pd.DataFrame:
    """In the form in which the reference was written."""
    ranks = t.t.get_ranks()
    answers: dict[str, Callable[[], pd.DataFrame]] = {
        "steps": lambda: pd.DataFrame({"step": t.get_profiler_steps()}),
        "temporal": lambda: t.get_temporal_breakdown(False),
        "overlap": lambda: t.get_comm_comp_overlap(False),
        "types": lambda: t.get_gpu_kernel_breakdown(False)[0],
        "kernels": lambda: _undisguised(t.get_gpu_kernel_breakdown(False)[1]),
        "idle": lambda: t.get_idle_time_breakdown(ranks, visualize=False)[0],
        "queue": lambda: _flat(t.get_queue_length_summary(ranks)),
        "bandwidth": lambda: _flat(t.get_memory_bw_summary(ranks)),
        "launches": lambda: _launches(t),
        "path": lambda: pd.concat(_path(t, rank, theirs) for rank in ranks),
    }
    return answers[table]().reset_index(drop=True)


def _undisguised(kernels: pd.DataFrame) -> pd.DataFrame:
    return kernels.assign(name=kernels["name"].str.replace(DISGUISED, ALL_REDUCE))


def _flat(summary: pd.DataFrame | None) -> pd.DataFrame:
    if summary is None:
        return pd.DataFrame()
    return summary.set_axis(summary.columns.map("_".join), axis=1).reset_index()


def _launches(t: TraceAnalysis) -> pd.DataFrame:
    tables = t.get_cuda_kernel_launch_stats(t.t.get_ranks(), visualize=False)
    parts = {rank: table.iloc[:, 1:].agg(_SUMMARY).T for rank, table in tables.items()}
    return pd.concat(parts, names=["rank", "column"]).query("count > 0").reset_index()


def _path(t: TraceAnalysis, rank: int, reference: pd.DataFrame) -> pd.DataFrame:
    annotation, instance = reference.astype({"annotation": str}).iloc[0, 1:3].fillna("")
    graph, _ = t.critical_path_analysis(rank, annotation, int(instance))
    edges = graph.get_critical_path_breakdown().replace({"bound_by": {"": "(dependency)"}})
    totals = edges.groupby("bound_by")["duration"].agg(edges="count", duration_us="sum")
    return totals.reset_index().assign(rank=rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default all")
    status = pd.read_csv(shared("hta-reference/status.csv"))
    warnings.simplefilter("ignore", TraceWarning)
    found = defaultdict(list)
    for name in parser.parse_args().cases or status["case"]:
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(SHARED, name, Path(scratch))
            for table in case.tables():
                for cause in case.causes(table) or ["none: the same"]:
                    found[cause].append(f"{name} ({table})")
    rows = [(cause, len(at), ", ".join(at) if len(at) <= 8 else "") for cause, at in found.items()]
    print_table(["cause of a difference", "tables", "which, if few"], sorted(rows))
    sys.exit(UNTIED in found)


if __name__ == "__main__":
    main()
