"""Tell the jobs in a folder apart, once the rows of all its traces are there."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hta_replay.archive.settings import hashes
from hta_replay.archive.shelf import Shelf
from hta_replay.arrays import Ints

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["trace_id", "status", "folder", "path", "rank", "world_size", "host", "start_ns"]
_ROWS_AT_ONCE = 200_000
_MOST_COMPARED = 128  # `assign_runs` compares all pairs
_APART_NS = 60 * 10**9


def group_into_jobs(shelf: Shelf) -> None:
    """Set `run` and `job` in each folder where a row lacks them."""
    for folders, numbers in _waiting_folders(shelf):
        rows = pa.concat_tables(_rows_in(folders, shelf.read(n, _COLUMNS)) for n in numbers)
        rows = rows.sort_by([("start_ns", "ascending"), ("path", "ascending")])
        keys, runs = rows["trace_id"], pa.array(_runs(rows))
        shelf.replace_heads((n, _with_runs(shelf.read(n), keys, runs)) for n in numbers)


def _waiting_folders(shelf: Shelf) -> Iterator[tuple[Ints, list[int]]]:
    """Some of them at a time, as hashes, with the parts that hold their rows."""
    waiting: dict[int, tuple[Ints, int]] = {}
    for number in shelf.numbers:
        rows = shelf.read(number, ["status", "run", "folder"])
        if len(own := rows.filter((pc.field("status") == "ok") & pc.field("run").is_null())):
            waiting[number] = hashes(own["folder"].unique()), len(rows)
    numbers = shelf.numbers if waiting else []
    present = {n: hashes(shelf.read(n, ["folder"])["folder"].unique()) for n in numbers}
    done = np.zeros(0, dtype=np.int64)
    while waiting:
        folders, count = done[:0], 0
        while waiting and count < _ROWS_AT_ONCE:
            more, rows_of_part = waiting.pop(min(waiting))
            folders, count = np.union1d(folders, more), count + rows_of_part
        folders = np.setdiff1d(folders, done, assume_unique=True)
        done = np.append(done, folders)
        if len(folders):
            yield folders, [n for n, own in present.items() if np.isin(own, folders).any()]


def _rows_in(folders: Ints, rows: pa.Table) -> pa.Table:
    rows = rows.filter(pc.field("status") == "ok")
    return rows.filter(np.isin(hashes(rows["folder"]), folders))


def _runs(rows: pa.Table) -> Ints:
    """`rows` are in order of start."""
    frame = rows.to_pandas().fillna({"rank": -1, "world_size": -1, "host": ""})
    frame["folder"] = frame["folder"].factorize()[0]
    by_folder = frame.groupby("folder")
    unclear = frame.duplicated(["folder", "rank"]) | (frame["rank"] < 0)
    unclear |= frame["world_size"] != by_folder["world_size"].transform("first")
    unclear = unclear.groupby(frame["folder"]).transform("any")
    is_crowded = by_folder["rank"].transform("size") > _MOST_COMPARED
    pause = is_crowded & (by_folder["start_ns"].diff() > _APART_NS)
    frame["stretch"] = pause.groupby(frame["folder"]).cumsum()

    stretches = frame.groupby(["folder", "stretch"])["rank"].transform("size")
    frame["alone"] = np.where(frame["rank"] < 0, frame.index, -1)
    frame["turn"] = frame.groupby(["folder", "stretch", "world_size", "rank"]).cumcount()
    compared = frame[unclear & stretches.between(2, _MOST_COMPARED)]
    turns = frame["turn"].to_numpy(copy=True)
    for _, own in compared.groupby(["folder", "stretch"]):
        turns[own.index] = _as_load_does(own)
    frame["turn"] = turns
    frame.loc[compared.index, "alone"] = -1

    keys = ["folder", "stretch", "world_size", "turn", "alone"]
    job = frame.groupby(keys, sort=False).ngroup()
    return np.asarray(job.groupby(frame["folder"]).rank(method="dense"), dtype=np.int64) - 1


def _as_load_does(files: "pd.DataFrame") -> list[int]:
    from hta_replay.trace.runs import Claim, assign_runs, with_named_ranks

    columns = (files[name].tolist() for name in ("rank", "world_size", "path", "start_ns", "host"))
    claims = [
        Claim(
            int(rank) if rank >= 0 else None,
            int(world_size),
            Path(path).parent,
            start_ns,
            file_name=Path(path).name,
            host=host,
        )
        for rank, world_size, path, start_ns, host in zip(*columns, strict=True)
    ]
    return [run for run, _ in assign_runs(with_named_ranks(claims))]


def _with_runs(rows: pa.Table, keys: pa.ChunkedArray, runs: pa.Array) -> pa.Table:
    run = pc.coalesce(runs.take(pc.index_in(rows["trace_id"], keys)), rows["run"])
    numbered = pc.binary_join_element_wise(rows["folder"], pc.add(run, 1).cast(pa.string()), "#")
    job = pc.if_else(pc.greater(run, 0).fill_null(False), numbered, rows["folder"])
    for name, column in ("run", run), ("job", job):
        rows = rows.set_column(rows.schema.get_field_index(name), name, column)
    return rows
