"""Offsets between the clocks of a run's hosts, from the ends of their collectives."""

from collections.abc import Iterable, Iterator

import numpy as np

from hta_replay.collectives.align import (
    Series,
    agree,
    best_shift,
    centre_and_spread,
    misfit,
    pair_up,
    sample_pairs,
    shifts_to_try,
)

# Ends differ by this much on one clock too.
_LEAST_OFFSET_NS = 20_000
_LEAST_SPREADS = 5
_USUAL_OFFSET_NS = 1_000_000
_COMMON_DIFFERENCES = 3


def clock_offsets(hosts: dict[int, str], channels: Iterable[dict[int, Series]]) -> dict[int, int]:
    """How far each process's clock is ahead of the common one, which is the first process's.

    `hosts` has "" where not known. `channels` has calls by process, the most telling first.
    """
    first_on_host = {host: process for process, host in reversed(hosts.items())}
    tied_to = {process: first_on_host[host] if host else process for process, host in hosts.items()}
    offsets = dict.fromkeys(hosts, 0)
    for channel in channels:
        reference = max(channel, key=lambda process: len(channel[process].end_ns))
        for own, series in channel.items():
            if tied_to[own] == tied_to[reference]:
                continue
            ahead = offsets[reference] + _ahead_ns(series, channel[reference]) - offsets[own]
            (kept, _), (moved, by) = sorted([(tied_to[reference], -ahead), (tied_to[own], ahead)])
            for process in [process for process in hosts if tied_to[process] == moved]:
                tied_to[process] = kept
                offsets[process] += by
    return offsets


def _ahead_ns(series: Series, reference: Series) -> int:
    def doubt(offset: int) -> float:
        moved = series.earlier_by(offset)
        unlikely = float((1 + abs(offset) / _USUAL_OFFSET_NS) ** 0.1)
        return (1 + misfit(moved, reference, pair_up(moved, reference))) * unlikely

    own, other = sample_pairs(series, reference, best_shift(series, reference, same_clock=False))
    differences = series.end_ns[own] - reference.end_ns[other]
    offset, spread = centre_and_spread(differences)
    if np.quantile(np.abs(differences - offset), 0.9) > reference.spacing_ns() / 4:
        # No one shift fits throughout: calls are missing on the way.
        offset = min([0, offset, *_common_differences(series, reference)], key=doubt)
        other = pair_up(series.earlier_by(offset), reference)
        if (other < 0).all():
            return 0
        offset, spread = centre_and_spread((series.end_ns - reference.end_ns[other])[other >= 0])
    return offset if abs(offset) > max(_LEAST_OFFSET_NS, _LEAST_SPREADS * spread) else 0


def _common_differences(series: Series, reference: Series) -> Iterator[int]:
    """The differences between ends that come up most often, under whichever shift."""
    pairs = [sample_pairs(series, reference, shift) for shift in shifts_to_try(series, reference)]
    own, other = np.concatenate(pairs, axis=1)
    alike = agree(series, own, reference, other)
    differences = np.sort((series.end_ns[own] - reference.end_ns[other])[alike])
    support = np.searchsorted(differences, differences + _LEAST_OFFSET_NS) - np.arange(alike.sum())
    for _ in range(min(_COMMON_DIFFERENCES, len(differences))):
        found = int(differences[support.argmax()])
        support[np.abs(differences - found) <= _LEAST_OFFSET_NS] = 0
        yield found
