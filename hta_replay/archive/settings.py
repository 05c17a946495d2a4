"""What decides a trace's rows, and the names and numbers by which a rerun knows them again."""

import json
import re
from dataclasses import asdict, dataclass, field
from functools import cached_property
from hashlib import blake2b
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hta_replay.arrays import Ints
from hta_replay.trace.stored import TraceFile, valid_text

_FOLDER_OF_RANKS = re.compile(r"(?i)(/(rank|node|host|worker|gpu)[-_=]?\d+)+$")


def analysis_version() -> str:
    return version("hta-replay")


@dataclass(frozen=True)
class Settings:
    max_duration_us: float
    kernel_kinds: dict[str, str]
    step_pattern: str | None
    job_pattern: str | None
    top_kernels: int
    events: bool
    version: str = field(default_factory=lambda: analysis_version())

    @cached_property
    def text(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if key != "version"})

    @property
    def of_load(self) -> dict[str, Any]:
        shared = ("max_duration_us", "kernel_kinds", "step_pattern")
        return {name: getattr(self, name) for name in shared} | {"workers": 1, "progress": False}

    def fingerprint(self, file: TraceFile) -> int:
        return hashed(f"{file.path}\0{file.size}\0{file.stamp}\0{self.version}\0{self.text}")

    def folder(self, file: TraceFile) -> str:
        if self.job_pattern and (found := re.search(self.job_pattern, str(file.path))):
            return valid_text("/".join(filter(None, found.groups())) or found[0])
        return valid_text(_FOLDER_OF_RANKS.sub("", str(file.path.parent)) or "/")


def trace_id(file: TraceFile) -> int:
    return hashed(str(file.path))


def hashed(text: str) -> int:
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def hashes(texts: pa.Array | pa.ChunkedArray) -> Ints:
    distinct = texts.unique()
    own = np.fromiter((hashed(text.as_py()) for text in distinct), np.int64, len(distinct))
    return np.asarray(own[np.asarray(pc.index_in(texts, distinct))])
