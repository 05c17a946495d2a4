"""Find the trace files behind files, folders and globs."""

# Where pathlib raises on an unknown user, a link loop or a closed folder, os.path does not.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH207

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hta_replay.errors import InputError

_SUFFIXES = (".json", ".gz", ".zst", ".bz2", ".xz")


class TraceFile(NamedTuple):
    path: Path
    named: bool  # asked for by name, as opposed to found in a folder or by a glob


def find_files(sources: Iterable[str | os.PathLike[str]]) -> list[TraceFile]:
    """Each file once, however many of the sources lead to it."""
    found: dict[str, TraceFile] = {}
    for source in sources:
        for file in _expand(os.fspath(source)):
            target = os.path.realpath(file.path)
            if file.named or target not in found:
                found[target] = file
    if not found:
        raise InputError("No trace was given. Name a file, a folder or a glob.")
    return list(found.values())


def _expand(source: str) -> list[TraceFile]:
    path = Path(os.path.expanduser(source))
    if not source or not os.path.lexists(path):
        matches = sorted(_glob(path))
        if not source or not matches:
            raise InputError(f"{source}: no such file or folder, and nothing matches it as a glob.")
    elif os.path.isdir(path):
        matches = [path]
    else:
        return [TraceFile(path, named=True)]
    files = [f for match in matches for f in (_search(match) if os.path.isdir(match) else [match])]
    if not files:
        raise InputError(f"{source}: holds no trace. Looked for {', '.join(_SUFFIXES)} files.")
    return [TraceFile(file, named=False) for file in files]


def _glob(pattern: Path) -> list[Path]:
    """`glob`'s own `**` runs round link loops."""
    if "**" not in pattern.parts:
        return [Path(match) for match in glob.glob(str(pattern))]
    split = pattern.parts.index("**")
    below = pattern.parts[split + 1 :] or ("*",)
    folders = [f for top in _glob(Path(*pattern.parts[:split])) for f in _folders(top)]
    return [match for f in folders for match in _glob(Path(glob.escape(str(f)), *below))]


def _search(top: Path) -> list[Path]:
    """Also what can't be looked into, as a rank may lie behind it."""
    found = []
    for folder in _folders(top):
        found += [] if os.access(folder, os.R_OK) else [folder]
        found += [
            path
            for path in _entries(folder)
            if (path.suffix.lower() in _SUFFIXES and os.path.isfile(path))
            or not os.path.exists(path)
        ]
    return sorted(found)


def _folders(top: Path) -> Iterator[Path]:
    """`top` and each folder below it once. Links are followed, unless they lead above `top`."""
    seen = set(Path(os.path.realpath(top)).parents)
    queue = [top]
    for folder in queue:
        if os.path.isdir(folder) and (target := folder.resolve()) not in seen:
            seen.add(target)
            queue += _entries(folder)
            yield folder


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(glob.glob("*", root_dir=folder))]
