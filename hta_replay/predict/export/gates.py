"""Layers and delays that release each record when the replay did."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Ints
from hta_replay.flows.records import Listed


def layers(step: Ints, start_ns: Ints, finish_ns: Ints) -> tuple[Ints, Ints]:
    """Each flow's layer, and when that layer is unlocked.

    A layer is a training step; steps whose flows overlap in time share one. Finer layers would be
    barriers that the job doesn't have, and slow it on another fabric.
    """
    flows = pd.DataFrame({"start": start_ns, "finish": finish_ns}).groupby(step)
    earlier_done = flows["finish"].max().cummax().shift(fill_value=0).to_numpy()
    rest_begun = flows["start"].min()[::-1].cummin()[::-1].to_numpy()
    opens_layer = earlier_done <= rest_begun
    opens_layer[:1] = True
    layer = (np.cumsum(opens_layer) - 1)[flows.ngroup().to_numpy()]
    return layer, earlier_done[opens_layer][layer]


def handover_times(start_ns: Ints, finish_ns: Ints, parents: Listed) -> Ints:
    """Each record's finish, or its first child's start if sooner: kernels can overlap."""
    handover = finish_ns.copy()
    np.minimum.at(handover, parents.value, start_ns[parents.row])
    return np.maximum(handover, start_ns)


def relative_delays(start_ns: Ints, finish_ns: Ints, unlock_ns: Ints, parents: Listed) -> Ints:
    """From the latest parent's finish, or the layer's unlock if later, to the start."""
    eligible = unlock_ns.copy()
    np.maximum.at(eligible, parents.row, finish_ns[parents.value])
    return np.asarray(np.maximum(start_ns - eligible, 0))
