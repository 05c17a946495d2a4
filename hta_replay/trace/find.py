"""Find the trace files that a command is to load together."""

import os
from collections.abc import Iterable
from dataclasses import replace

from hta_replay.errors import InputError
from hta_replay.trace import archives
from hta_replay.trace.stored import TraceFile
from hta_replay.trace.stores import shown
from hta_replay.trace.walk import Search

_SUFFIXES = (".json", ".gz", ".zst", ".bz2", ".xz", ".parquet")
_OTHER_PROFILERS = (
    ".nsys-rep",
    ".qdrep",
    ".ncu-rep",
    ".sqlite",
    ".pftrace",
    ".perfetto-trace",
    ".pickle",
)


def find_files(sources: Iterable[str | os.PathLike[str] | TraceFile]) -> list[TraceFile]:
    """Each file once, however many of the sources lead to it."""
    found: dict[str, TraceFile] = {}
    for source in sources:
        for file in [source] if isinstance(source, TraceFile) else _expand(os.fspath(source)):
            target = str(file.path) if file.place else os.path.realpath(file.path)
            if file.named or file.place or target not in found:
                found[target] = file  # of two members with one name, the later counts
    if not found:
        raise InputError("No trace was given. Name a file, a folder, a glob, an archive or a URL.")
    return list(found.values())


def _expand(source: str) -> list[TraceFile]:
    search = Search(_SUFFIXES, hidden=False, wanted=_can_end, on_fault=_refuse)
    files = list(search.files(source))
    if source != "-" and all(map(_is_closed_archive, files)):
        # Beside loose traces an archive is mostly their copy; alone, it is what was meant.
        bundles = replace(search, suffixes=archives.SUFFIXES).files(source)
        files = [member for bundle in bundles for member in search.unpacked(bundle)]
    if files:
        return sorted(files, key=lambda file: file.path.parts)
    advice = f"Looked for {', '.join(_SUFFIXES)} files."
    others = replace(search, suffixes=_OTHER_PROFILERS).files(source)
    if source != "-" and (other := next(others, None)):
        advice = f"{other.path.name} is not from torch.profiler. Name it, to learn what it is."
    raise InputError(f"{shown(source)}: holds no trace. {advice}")


def _is_closed_archive(file: TraceFile) -> bool:
    return not file.named and file.path.name.lower().endswith(archives.SUFFIXES)


def _can_end(file: TraceFile) -> bool:
    """Reading a pipe that merely lies in a folder would wait for ever."""
    return file.named or not file.is_pipe


def _refuse(error: InputError) -> None:
    raise error
