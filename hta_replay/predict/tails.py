"""What each call takes after its collective's first end, under a what-if."""

import numpy as np
import pandas as pd

from hta_replay.arrays import Floats
from hta_replay.collectives.match import Collectives
from hta_replay.predict.job import Job
from hta_replay.predict.network.transfers import Transfers

_ENDS = "source", "destination"


def predict_tails(job: Job, transfers: Transfers, modelled: bool) -> Floats:
    """A rank's surplus of bytes follows the network. The rest, like a stall, never grows."""
    calls, known = job.run.calls, job.calibration.prices.known
    collective, waits = calls["collective"].to_numpy(), calls["waits"].to_numpy()
    measured = job.graph.duration_ns[job.graph.call_end_task].astype(np.float64)
    sending = np.minimum(measured, _surplus_ns(job.run))
    rest = measured - sending
    if modelled:
        family = np.where(waits, job.calibration.family[collective], -1)
        usual = calls.assign(tail=rest).groupby(family)["tail"].transform("median")
        rest = np.where(family >= 0, usual, rest)
    ratio = transfers.ratio[collective]
    rest_ratio = np.where(waits & known[collective], np.minimum(ratio, 1), ratio)
    return np.asarray(sending * ratio + rest * rest_ratio)


def _surplus_ns(run: Collectives) -> Floats:
    """By call: the time for what it sends or receives beyond the rank that moves least."""
    calls = run.calls[["collective", "rank"]]
    if run.splits.empty:
        return np.zeros(len(calls))
    sums = (run.splits.groupby(["collective", end])["bytes"].sum() for end in _ENDS)
    sent, received = (calls.join(own, on=["collective", "rank"])["bytes"] for own in sums)
    moved = pd.Series(np.fmax(sent, received))
    least = moved.groupby(calls["collective"]).transform("min")
    transfer = run.table["transfer_ns"].to_numpy()[calls["collective"]]
    return np.asarray((moved / least - 1).fillna(0) * transfer)
