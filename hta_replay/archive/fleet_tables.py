"""The sums of a scan as the frames that users see. docs/fleet.md lists their columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hta_replay.archive.fleet_scan import BUCKETS, HOUR_US, PARTS
from hta_replay.archive.fleet_source import StoredTable
from hta_replay.archive.fleet_sums import job_keys
from hta_replay.errors import InputError

_TIMES = list(PARTS.values())


def shares(cells: pd.DataFrame) -> pd.DataFrame:
    sums = cells.groupby("basis")[["traces", *_TIMES]].sum()
    hours = sums[_TIMES].sum(axis=1) / HOUR_US
    return _with_shares(sums.assign(hours=hours)).reset_index()


def devices(cells: pd.DataFrame) -> pd.DataFrame:
    sums = _gpu_sums(cells[cells["basis"] == "device"], "device")
    return sums.sort_values("gpu_hours", ascending=False, kind="stable", ignore_index=True)


def days(cells: pd.DataFrame) -> pd.DataFrame:
    sums = _gpu_sums(cells, "day")
    return sums.assign(day=pd.to_datetime(sums["day"] * 86_400, unit="s"))


def buckets(cells: pd.DataFrame) -> pd.DataFrame:
    sums = cells.groupby("bucket")[["traces", "raw_gpu_hours", "gpu_hours"]].sum()
    ends = list(BUCKETS.values())
    limits = {"bucket": list(BUCKETS), "from_us": [0, *ends[:-1]], "to_us": ends}
    return pd.DataFrame(limits).join(sums.reindex(range(len(ends)), fill_value=0))


def failures(failed_cells: pd.DataFrame, traces: StoredTable) -> pd.DataFrame:
    sums = failed_cells.groupby("cause", dropna=False).agg({"traces": "sum", "row": "min"})
    sums = sums.sort_values("traces", ascending=False, kind="stable").reset_index()
    first = traces.rows(sums.pop("row").to_numpy(), ["path", "error"]).to_pandas()
    return sums.assign(example_path=first["path"], example_error=first["error"])


def inflated(sums: pa.Table, traces: StoredTable) -> pd.DataFrame:
    paths = traces.rows(sums["row"].to_numpy(), ["path"]).to_pandas()
    return pd.DataFrame(paths.join(sums.drop_columns(["row", "excess"]).to_pandas()))


def jobs(sums: pa.Table, traces: StoredTable, findings: StoredTable) -> pd.DataFrame:
    names = traces.rows(sums["row"].to_numpy(), ["job"])["job"]
    if (job_keys(names) != sums["key"].to_numpy()).any():
        raise InputError("The dataset changed while it was being read.")
    own = sums.to_pandas().rename(columns=PARTS)
    table = own[["traces", "failed", "gpu_hours"]].assign(
        wasted_hours=own["wasted"] / HOUR_US,
        step_us=own["step_us"] / own["with_steps"].replace(0, np.nan),
    )
    table = _with_shares(table.join(own[_TIMES]))
    table.insert(0, "job", names.to_pandas())
    return table.assign(finding=table["job"].map(_best_findings(findings, names)).astype("str"))


def _best_findings(findings: StoredTable, names: pa.ChunkedArray) -> dict[str, str]:
    best: dict[str, str] = {}
    for batch in findings.batches(["job", "title"]):
        own = batch.filter(pc.is_in(batch["job"], names.combine_chunks()))
        for job, title in zip(own["job"].to_pylist(), own["title"].to_pylist(), strict=True):
            best.setdefault(job, title)
    return best


def _gpu_sums(cells: pd.DataFrame, key: str) -> pd.DataFrame:
    cells = cells.assign(**{c: cells[c].where(cells["basis"] == "device", 0) for c in _TIMES})
    sums = cells.groupby(key, dropna=False)[["traces", "gpu_hours", *_TIMES]].sum()
    return _with_shares(sums).reset_index()


def _with_shares(sums: pd.DataFrame) -> pd.DataFrame:
    """In place of the times."""
    whole = sums[_TIMES].sum(axis=1).replace(0, np.nan)
    percents = {f"{part}_pct": 100 * sums[column] / whole for part, column in PARTS.items()}
    return sums.drop(columns=_TIMES).assign(**percents)
