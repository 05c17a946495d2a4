"""Output files that appear whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from hta_replay.errors import writing

_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"))


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Where to write. It has the name of `path`, and takes its place only if the block ends well.

    A pipe or a device can't be replaced, so it is written in place.
    """
    with writing(path):
        if path.parent in _STREAM_FOLDERS or (path.exists() and not path.is_file()):
            yield path
            return
        target = path.resolve()  # a link stays a link
        with TemporaryDirectory(prefix=".hta-replay-", dir=target.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
