"""One file, from its path to clean columns. Runs in the loader's workers, so it needs no pandas."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hta_replay.errors import InputError
from hta_replay.trace.columns import ColumnBuilder, Columns, Damage
from hta_replay.trace.compress import RankShare, compress
from hta_replay.trace.defaults import ParserName
from hta_replay.trace.files import TraceFile, TraceReader, open_trace
from hta_replay.trace.metadata import Metadata, read_metadata
from hta_replay.trace.parsers import batched
from hta_replay.trace.parsers.envelope import NotATraceError
from hta_replay.trace.parsers.objects import UnsoundError, parse_streaming, parse_whole
from hta_replay.trace.schema import EventDecoder

PARSERS: dict[str, Callable[[TraceReader, ColumnBuilder], None]] = {
    "batched": batched.parse,
    "json": parse_whole,
    "ijson": parse_streaming,
}


@dataclass(frozen=True)
class ReadOptions:
    parser: ParserName
    max_duration_ns: int
    extra_args: tuple[str, ...]


@dataclass
class CleanFile:
    path: Path
    metadata: Metadata
    columns: Columns
    shares: list[RankShare]
    damage: Damage


def read_file(
    file: TraceFile, options: ReadOptions, on_position: Callable[[int], None] | None = None
) -> CleanFile | None:
    """None for a file that was not asked for by name and is JSON of another kind."""
    try:
        builder = _parse(file.path, options, on_position)
        metadata = read_metadata(builder.metadata)
        columns = builder.finish()
        shares = compress(columns, metadata.base_time_ns, options.max_duration_ns)
        shares[0].dropped["unreadable"] += builder.damage.unreadable
        if not any(share.events for share in shares):
            raise _why_empty(shares[0], builder.damage)
    except InputError as error:
        if isinstance(error, NotATraceError) and not file.named:
            return None
        raise InputError(f"{file.path}: {error}") from error
    return CleanFile(file.path, metadata, columns, shares, builder.damage)


def _parse(
    path: Path, options: ReadOptions, on_position: Callable[[int], None] | None
) -> ColumnBuilder:
    def attempt(parser: str) -> ColumnBuilder:
        builder = ColumnBuilder(EventDecoder(options.extra_args))
        with open_trace(path, on_position) as reader:
            PARSERS[parser](reader, builder)
        return builder

    try:
        return attempt(options.parser)
    except UnsoundError:
        return attempt("batched")


def _why_empty(share: RankShare, damage: Damage) -> InputError:
    if damage.cut_off_at is not None:
        return InputError(
            f"ends at byte {damage.cut_off_at:,} without one whole event. "
            "Record it again, and let the job finish writing it."
        )
    if damage.unreadable:
        return InputError(
            f"has no readable event; the first bad one is at byte {damage.first_unreadable_at:,}. "
            "Expected the JSON that torch.profiler's export_chrome_trace writes."
        )
    if dropped := ", ".join(f"{n:,} {reason}" for reason, n in share.dropped.items() if n):
        return InputError(f"all its events were dropped ({dropped}). Times must be microseconds.")
    return InputError(
        'has no interval events ("ph": "X"). Check that the profiler was active during the work.'
    )
