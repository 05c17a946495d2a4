"""What hta-replay raises and warns with. Anything else that escapes is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Input that can't be used. The message names the file or option, the cause and the remedy."""


class TraceWarning(UserWarning):
    """Something in a trace was dropped, repaired or guessed."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: can't be written: {error.strerror or error}.") from error
