"""Read a trace file as plain JSON, and write a changed copy of it."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from xopen import xopen

from hta_replay.errors import InputError, writing
from hta_replay.trace.files import open_trace
from hta_replay.trace.load import Source
from hta_replay.trace.schema import DECODE_ERRORS
from hta_replay.trace.stored import TraceFile
from hta_replay.whole_file import whole_file


def read_raw(file: str, stored: Mapping[str, TraceFile]) -> dict[str, Any]:
    try:
        with open_trace(stored.get(file, Path(file)), None) as reader:
            content = msgspec.json.decode(reader.read(2**62).removeprefix(BOM_UTF8))
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except DECODE_ERRORS as error:
        raise InputError(
            f"{file}: is no valid JSON ({error}), so it can't be copied. "
            "hta_replay.write_timeline writes the events that could be read."
        ) from error
    return content if isinstance(content, dict) else {"traceEvents": content}


def write_raw(file: Source, content: dict[str, Any], inputs: Iterable[str]) -> None:
    """With gzip whatever the name, as HTA does. Trace viewers go by the content."""
    path = Path(file).expanduser()
    refuse_input(path, inputs)
    text = msgspec.json.encode(content, enc_hook=lambda number: number.item())
    with whole_file(path) as draft, xopen(draft, "wb", 2, threads=0, format="gz") as output:
        output.write(text)


def refuse_input(path: Path, inputs: Iterable[str]) -> None:
    # Where pathlib raises on a closed folder, os.path does not.
    exists = os.path.exists
    if exists(path) and any(exists(file) and path.samefile(file) for file in inputs):
        raise InputError(f"{path}: is one of the loaded files. Choose another name or folder.")


def output_folder(folder: Source) -> Path:
    path = Path(folder).expanduser()
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    return path
