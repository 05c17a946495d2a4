"""What the readers of fabric files share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hta_replay.errors import InputError


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise InputError(f"It is larger than the limit of {most_bytes >> 10:,} KiB.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"It can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError("It is not UTF-8 text. Unpack it, or save it as UTF-8.") from error


@contextmanager
def errors_about(subject: object) -> Iterator[None]:
    """Puts the subject's name before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
