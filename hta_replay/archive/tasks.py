"""The work that the driver hands out, and the rows that need no look into a file."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import pyarrow as pa

from hta_replay.archive.schema import REPLAYS, TRACES, Cause
from hta_replay.archive.settings import Settings, trace_id
from hta_replay.archive.shelf import Rows
from hta_replay.trace.stored import TraceFile, valid_text

_LATEST_S = 2**33


class Job(NamedTuple):
    job_id: int
    name: str
    files: list[TraceFile]


@dataclass(frozen=True)
class Task:
    """Some traces, or one job to replay."""

    items: list[TraceFile] | list[Job]
    settings: Settings
    crashes: int = 0


class Done(NamedTuple):
    items: int  # the task's first so many; a slow task leaves the rest, so that these get saved
    rows: Rows


def file_columns(file: TraceFile, settings: Settings) -> dict[str, Any]:
    folder = settings.folder(file)
    return {
        "trace_id": trace_id(file),
        "path": valid_text(str(file.path)),
        "status": "ok",
        "job": folder,
        "folder": folder,
        "size_bytes": file.size,
        "modified": moment(file.modified_s),
        "analyzed_at": datetime.now(UTC),
        "analysis_version": settings.version,
        "settings": settings.text,
        "fingerprint": settings.fingerprint(file),
    }


def job_columns(job: Job) -> dict[str, Any]:
    return {"job_id": job.job_id, "job": job.name, "status": "ok", "traces": len(job.files)}


def failure_columns(cause: Cause, error: str) -> dict[str, Any]:
    return {"status": "failed", "cause": cause, "error": valid_text(error)[:2000]}


def failure_rows(item: TraceFile | Job, settings: Settings, cause: Cause, error: str) -> Rows:
    failure = failure_columns(cause, error)
    if isinstance(item, Job):
        return {"replays": pa.Table.from_pylist([job_columns(item) | failure], REPLAYS)}
    return {"traces": pa.Table.from_pylist([file_columns(item, settings) | failure], TRACES)}


def moment(seconds: float | None, earliest: float = 0) -> datetime | None:
    if seconds is None or not earliest <= seconds < _LATEST_S:
        return None
    return datetime.fromtimestamp(seconds, UTC)
