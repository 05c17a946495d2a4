"""A dataset's folder, on a disk or behind a URL: its format, and the files in it."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hta_replay.archive.schema import FORMAT_NAME, FORMAT_VERSION, MARKER_FILE, part_path
from hta_replay.errors import InputError
from hta_replay.trace.stored import cause_of
from hta_replay.trace.stores import local_path, open_url, shown

PART_NAME = re.compile(r"part-(\d{6,})\.parquet")
LOCK, STAGING = "_lock", "_staging"
HOW_TO_MEND = (
    "delete the files with its number from all tables, and `batch` will make their rows again."
)


class Location:
    """Names are relative to `root`, which is a path of the fsspec file system `fs`."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        url = os.fspath(out)
        local = local_path(url)
        self.is_local = local is not None
        self.label = shown(url)
        self.fs, root = open_url("file://" if local else url)
        self.root: str = str(Path(local).absolute()) if local else root.rstrip("/")

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def sizes(self, folder: str) -> dict[str, int]:
        """By name; empty if there is no such folder."""
        self.fs.invalidate_cache()
        try:
            listed = self.fs.ls(self.path(folder), detail=True)
        except FileNotFoundError:
            return {}
        finally:
            self.fs.invalidate_cache()
        own = len(self.path(folder).rstrip("/"))
        names = {about["name"].rstrip("/"): about["size"] for about in listed}
        return {name.rpartition("/")[2]: size for name, size in names.items() if len(name) > own}

    def parts(self, table: str) -> dict[int, int]:
        """The size of each of a table's files, by number."""
        named = ((PART_NAME.fullmatch(name), size) for name, size in self.sizes(table).items())
        return dict(sorted((int(found[1]), size) for found, size in named if found))

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self.fs.cat_file(self.path(name)))
        except FileNotFoundError:
            return None

    def read_part(self, table: str, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        with self.open_part(table, number) as part:
            return part.read(columns, use_threads=False)

    @contextmanager
    def open_part(
        self, table: str, number: int, coded: Sequence[str] = ()
    ) -> Iterator[pq.ParquetFile]:
        name = part_path(table, number)
        try:
            with self.fs.open(self.path(name), "rb") as file:
                yield pq.ParquetFile(
                    file, read_dictionary=list(coded), page_checksum_verification=True
                )
        except (pa.ArrowInvalid, OSError) as error:  # a wrong checksum is the second
            raise self.unreadable(name, error) from error

    def unreadable(self, name: str, error: Exception) -> InputError:
        cause = cause_of(error)[:200].strip()
        return InputError(
            f"{self.label}/{name}: can't be read ({cause}). If it is damaged, {HOW_TO_MEND}"
        )

    def write(self, name: str, content: bytes | memoryview) -> None:
        """To last through a power cut."""
        self.make_folder(name.rpartition("/")[0])
        if not self.is_local:
            self.fs.pipe_file(self.path(name), bytes(content))
            return
        with Path(self.path(name)).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def move(self, source: str, target: str) -> None:
        """Readers see the old `target` or the new one."""
        self.make_folder(target.rpartition("/")[0])
        paths = self.path(source), self.path(target)
        if self.is_local:
            Path(paths[0]).replace(paths[1])
            folder = os.open(Path(paths[1]).parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        elif self.fs.async_impl:  # an object store, whose `mv` would take brackets for a glob
            self.fs.cp_file(*paths)
            self.fs.rm_file(paths[0])
        else:
            self.fs.mv(*paths)

    def remove(self, name: str) -> None:
        self.fs.rm_file(self.path(name))

    def make_folder(self, name: str) -> None:
        if not self.fs.async_impl:  # object stores have none, and s3fs would make the bucket
            self.fs.makedirs(self.path(name), exist_ok=True)

    @contextmanager
    def faults(self, doing: str = "written") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # every store's client has classes of its own
            if isinstance(error, InputError) or (self.is_local and not isinstance(error, OSError)):
                raise
            raise InputError(f"{self.label}: can't be {doing}: {cause_of(error)}.") from error

    def has_dataset(self) -> bool:
        """Raises for one that this version can't use."""
        if (text := self.read(MARKER_FILE)) is None:
            return False
        try:
            marker = json.loads(text)
            version = int(marker["version"]) if marker["format"] == FORMAT_NAME else 0
        except (ValueError, LookupError, TypeError):
            version = 0
        if version < 1:
            raise InputError(f"{self.label}: its {MARKER_FILE} is not one that `batch` wrote.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.label}: is a dataset of format {version}, and this hta-replay reads up to "
                f"{FORMAT_VERSION}. Upgrade hta-replay."
            )
        return True


def open_dataset(out: str | os.PathLike[str]) -> Location:
    location = Location(out)
    with location.faults("read"):
        if not location.has_dataset():
            raise InputError(
                f"{location.label}: holds no dataset. `hta-replay batch SOURCE -o OUT` writes one."
            )
    return location
