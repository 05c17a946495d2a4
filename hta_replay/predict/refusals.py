"""Questions that a trace can't answer."""

from collections.abc import Sequence

import numpy as np

from hta_replay.collectives.match import Collectives
from hta_replay.errors import InputError
from hta_replay.predict.job import Job
from hta_replay.predict.network.exchanges import sized_by_model
from hta_replay.predict.network.unpriced import unpriced_share
from hta_replay.predict.what_if import WhatIf

HOW_TO_RECORD_SIZES = "record_shapes=True in the profiler records sizes, except inside CUDA graphs"
_MOST_UNPRICED_SHARE = 0.5
_LEAST_OF_WIRE_TIME = 0.6


def check_ranks(jobs: Sequence[Job], what_if: WhatIf) -> None:
    loaded = {events.process.rank for job in jobs for events in job.run.processes}
    if missing := set(what_if.slow_ranks) - loaded:
        raise InputError(
            f"Rank {min(missing)} was not loaded, so it can't be slowed. Name one that was, such "
            f"as {min(loaded)}: the others would wait for it alike."
        )
    if what_if.no_stragglers and all(len(job.run.processes) < 2 for job in jobs):
        raise InputError("One rank's trace can't show a straggler. Load all ranks of the job.")
    projected = any(events.process.projected_to for job in jobs for events in job.run.processes)
    if projected and (what_if.uses_model or what_if.changes_bandwidth):
        raise InputError("This trace is a projection. Ask all changes of the measured one at once.")


def check_sizes(job: Job, what_if: WhatIf) -> None:
    questions = {
        "another world size": what_if.world_size not in (None, job.run.world_size),
        "another fabric": what_if.fabric,
        "another placement": what_if.placement is not None,
        "NVLink for the experts": what_if.expert_nvlink,
        "a slow link": what_if.slow_links,
        "modelled collectives": what_if.comm == "modelled",
    }
    share = unpriced_share(job.run, job.calibration)
    for question, asked in questions.items():
        if asked and share > _MOST_UNPRICED_SHARE:
            raise InputError(
                f"The trace can't tell what {question} would do: {share:.0%} of its transfer time "
                f"is in collectives without a size or known ranks ({how_to_get_sizes(job.run)}). "
                "--bandwidth still gives an upper bound."
            )
    if what_if.uses_model or what_if.changes_bandwidth:
        _check_model_sizes(job)


def how_to_get_sizes(run: Collectives) -> str:
    lacking = run.sizing.lacking
    return f"give {lacking} to work them out" if lacking else HOW_TO_RECORD_SIZES


def _check_model_sizes(job: Job) -> None:
    prices = job.calibration.prices
    if (own := sized_by_model(job.run, prices)).any():
        had = job.calibration.service.alone_ns[own]
        if (ratio := np.median(had / prices.slowest_ns[own])) < _LEAST_OF_WIRE_TIME:
            raise InputError(
                f"These sizes can't be the trace's: its transfers took {ratio:.0%} of the time "
                f"that the links of {job.calibration.fabric.name} need for them. Check --tokens, "
                "--hidden, --top-k and --dtype, or name the job's fabric with --recorded-on."
            )
