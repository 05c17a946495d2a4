"""Questions that a trace can't answer."""

from collections.abc import Sequence

from hta_replay.errors import InputError
from hta_replay.predict.job import Job
from hta_replay.predict.network.unpriced import unpriced_share
from hta_replay.predict.what_if import WhatIf

HOW_TO_RECORD_SIZES = "record_shapes=True in the profiler records sizes, except inside CUDA graphs"
_MOST_UNPRICED_SHARE = 0.5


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
        "a slow link": what_if.slow_links,
        "modelled collectives": what_if.comm == "modelled",
    }
    share = unpriced_share(job.run, job.calibration)
    for question, asked in questions.items():
        if asked and share > _MOST_UNPRICED_SHARE:
            raise InputError(
                f"The trace can't tell what {question} would do: {share:.0%} of its transfer time "
                f"is in collectives without a size or known ranks ({HOW_TO_RECORD_SIZES}). "
                "--bandwidth still gives an upper bound."
            )
