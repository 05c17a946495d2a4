"""What a saved trace may be called. The command line asks before it imports anything heavy."""

import os

from hta_replay.errors import InputError

JSON_SUFFIXES = (".json", ".gz", ".zst", ".bz2", ".xz")


def check_name(path: str | os.PathLike[str]) -> None:
    """Also keeps a slip of the hand from replacing a recording."""
    name = os.fspath(path)
    if "://" in name:
        raise InputError(f"{name}: a trace is saved to a local file. Save it, and then copy it.")
    if name.lower().endswith(JSON_SUFFIXES):
        raise InputError(f"{name}: a saved trace is a Parquet file. End its name in .parquet.")
