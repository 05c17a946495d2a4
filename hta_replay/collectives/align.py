"""Line up two ranks' calls in one group, though each may have begun recording at another call."""

from typing import NamedTuple

import numpy as np

from hta_replay.arrays import Flags, Floats, Ints

_SHIFTS_TO_EACH_SIDE = 8
_USUAL_SPREAD_NS = 2_000
_USUAL_CLOCK_ERROR_NS = 1_000_000
_MOST_PAIRS_COMPARED = 256


class Series(NamedTuple):
    """One rank's calls in a group, in program order."""

    end_ns: Ints
    operation: Ints  # -1 where it is not known
    size_bytes: Floats  # NaN where it is not known, or may differ between ranks


class Alignment(NamedTuple):
    shift: int  # call `i` is the reference's call `i + shift`
    pairs: int
    offset_ns: int  # the median of its ends minus the reference's
    spread_ns: float  # the median distance from that


def align(series: Series, reference: Series, same_clock: bool) -> Alignment:
    """The shift under which the calls agree best, given that a collective's calls end together."""
    longest = min(len(series.end_ns), len(reference.end_ns))

    def doubt(shift: int) -> tuple[float, int]:
        own, other = _pairs(series, reference, shift)
        _, pairs, offset, spread = _compare(series, reference, shift)
        differing = 1 - agree(series, own, reference, other).mean()
        if same_clock:
            timing = abs(offset) + spread + _USUAL_SPREAD_NS
        else:
            # A steady difference may be the clocks', so it weighs far less than an unsteady one.
            timing = (spread + _USUAL_SPREAD_NS) * (1 + abs(offset) / _USUAL_CLOCK_ERROR_NS) ** 0.25
        return timing * (longest / pairs) ** 2 * (1 + 100 * differing), abs(offset)

    return _compare(series, reference, min(_shifts_to_try(series, reference), key=doubt))


def agree(series: Series, own: Ints, reference: Series, other: Ints) -> Flags:
    """Whether nothing known of the two calls of each pair tells them apart."""
    operation, expected = series.operation[own], reference.operation[other]
    sizes_differ = np.abs(series.size_bytes[own] - reference.size_bytes[other]) > 0
    return np.asarray(((operation == expected) | (operation < 0) | (expected < 0)) & ~sizes_differ)


def _shifts_to_try(series: Series, reference: Series) -> list[int]:
    """Those near lining up the first calls, the last calls, and the calls nearest in time."""
    count, expected = len(series.end_ns), len(reference.end_ns)
    by_time = int(np.count_nonzero(reference.end_ns < series.end_ns[count // 2])) - count // 2
    near = range(-_SHIFTS_TO_EACH_SIDE, _SHIFTS_TO_EACH_SIDE + 1)
    shifts = {centre + step for centre in (0, expected - count, by_time) for step in near}
    # A few pairs agree by chance.
    return sorted(
        s for s in shifts if 2 * (min(count, expected - s) - max(0, -s)) > min(count, expected)
    )


def _pairs(series: Series, reference: Series, shift: int) -> tuple[Ints, Ints]:
    first, stop = max(0, -shift), min(len(series.end_ns), len(reference.end_ns) - shift)
    own = np.arange(first, stop, 1 + (stop - first) // _MOST_PAIRS_COMPARED)
    return own, own + shift


def _compare(series: Series, reference: Series, shift: int) -> Alignment:
    own, other = _pairs(series, reference, shift)
    differences = np.sort(series.end_ns[own] - reference.end_ns[other])
    offset = int(differences[len(own) // 2])
    spread = float(np.sort(np.abs(differences - offset))[len(own) // 2])
    pairs = min(len(series.end_ns), len(reference.end_ns) - shift) - max(0, -shift)
    return Alignment(shift, pairs, offset, spread)
