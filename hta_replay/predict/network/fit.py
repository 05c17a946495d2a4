"""Fit a latency and a time per byte to transfers that differ only in size."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats

# Below this size, nearly all of a transfer's time is latency on any network.
LATENCY_BOUND_BYTES = 32 << 10
_TELLING_SIZE_RATIO = 3


class Line(NamedTuple):
    latency_ns: float
    ns_per_byte: float
    latency_fitted: bool  # else the sizes were too alike, and it is the model's


def size_classes(size_bytes: Floats) -> Floats:
    return np.floor(np.log2(size_bytes))


def fit_line(size_bytes: Floats, time_ns: Floats, expected: Line) -> Line:
    """Through the median of each class of size, since stalls make single transfers long."""
    classes = pd.DataFrame({"size": size_bytes, "time": np.maximum(time_ns, 1)})
    classes["rate"] = classes["time"] / classes["size"]
    by_class = classes.groupby(size_classes(size_bytes))
    size, count = by_class["size"].median().to_numpy(), by_class.size().to_numpy()
    time = by_class["rate"].median().to_numpy() * size
    if size.max() < LATENCY_BOUND_BYTES:
        ns_per_byte = min(expected.ns_per_byte, (time / size).min() / 2)
        return Line(float(np.median(time_ns - size_bytes * ns_per_byte)), ns_per_byte, True)
    # Between relative errors, which noisy small calls would rule, and absolute ones
    weight = np.sqrt(count / time)
    latency_ns = min(expected.latency_ns, time.min() / 2)
    if told := size.max() >= _TELLING_SIZE_RATIO * size.min():
        terms = np.column_stack((weight, weight * size / size.max()))
        fitted = np.linalg.lstsq(terms, weight * time)[0][0]
        latency_ns = float(np.clip(fitted, 0, min(time.min(), time[-1] * 0.9)))
    ns_per_byte = np.sum(weight**2 * size * (time - latency_ns)) / np.sum((weight * size) ** 2)
    return Line(latency_ns, float(ns_per_byte), bool(told))
