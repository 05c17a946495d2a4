"""Tell the saved traces among the files that were found from JSON and from other Parquet files."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from hta_replay.errors import InputError
from hta_replay.trace.model import Trace, events_by_process
from hta_replay.trace.read import SkippedFile
from hta_replay.trace.saved.names import JSON_SUFFIXES
from hta_replay.trace.stored import TraceFile, is_web, open_stored

FOREIGN = "is a Parquet file that `hta-replay save` did not write"
STRAY_PREDICTION = "is a prediction among measured traces; name it to load it"
_REPEATS = "holds ranks that were loaded from other files; name it to load it"
_MAGIC = b"PAR1"


class Saved(NamedTuple):
    file: TraceFile
    trace: Trace


def is_parquet(file: TraceFile) -> bool:
    """By content, unless the name says JSON, or a look would use up a pipe or cost a download."""
    name = str(file.path).lower()
    if file.is_pipe or name.endswith(JSON_SUFFIXES):
        return False
    if is_web(file) and name.partition("?")[0].endswith((".parquet", *JSON_SUFFIXES)):
        return name.partition("?")[0].endswith(".parquet")
    head = b""
    with suppress(InputError), open_stored(file) as stored:
        head = stored.read(len(_MAGIC))
    return head == _MAGIC or (name.endswith(".parquet") and not head.strip(b"\0"))


def read_parquet_file(file: TraceFile, among_json: bool) -> Saved | SkippedFile | None:
    """None for one that holds something else and was not asked for by name."""
    from hta_replay.trace.saved.file import is_saved_trace, read_footer, read_saved

    try:
        with open_stored(file) as stored:
            if is_saved_trace(footer := read_footer(stored)):
                return Saved(file, read_saved(stored, footer))
    except InputError as error:
        if among_json and not file.named:
            return SkippedFile(file.path, str(error).partition(". ")[0].removesuffix("."))
        raise InputError(f"{file.path}: {error}") from error
    if file.named:
        raise InputError(f"{file.path}: {_what_else(footer.schema.names)}")
    return None


def without_strays(
    saved: Sequence[Saved], from_json: Trace | None
) -> tuple[list[Saved], list[SkippedFile]]:
    """What was saved beside its traces must not pass for one more run of the job."""
    measured = [own.trace for own in saved if not own.trace.assumptions]
    all_predicted = not measured and (from_json is None or from_json.assumptions)
    if all_predicted or len(saved) + (from_json is not None) < 2:
        return list(saved), []
    seen = _recordings(from_json) if from_json else set()
    kept, skipped = [], []
    for own in sorted(saved, key=lambda own: (not own.file.named, -len(own.trace.processes))):
        if not own.file.named and own.trace.assumptions:
            skipped.append(SkippedFile(own.file.path, STRAY_PREDICTION))
        elif not own.file.named and seen & _recordings(own.trace):
            skipped.append(SkippedFile(own.file.path, _REPEATS))
        else:
            kept.append(own)
            seen |= set() if own.trace.assumptions else _recordings(own.trace)
    return kept, skipped


def _recordings(trace: Trace) -> set[Hashable]:
    """What tells one rank's recording from another's, wherever its file has moved."""
    return {
        (own.process.rank_known and own.process.rank + 1, own.process.metadata.host, *ends)
        for own in events_by_process(trace)
        if (ends := [*own.start[:1].tolist(), *own.start[-1:].tolist()])
    }


def _what_else(columns: Sequence[str]) -> str:
    listed = ", ".join(columns[:4])[:100] + (", ..." if len(columns) > 4 else "")
    return (
        f"is a Parquet file ({listed}), but no trace that `hta-replay save` wrote. "
        "`simulate` reads flows, and `fleet` the folder that `batch` writes."
    )
