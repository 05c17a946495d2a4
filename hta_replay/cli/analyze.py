"""`hta-replay analyze`."""

from typing import Annotated

import typer

from hta_replay.cli import options
from hta_replay.cli.output import print_summary
from hta_replay.trace.defaults import MAX_DURATION_US


def analyze(
    paths: options.Paths,
    as_json: options.Json = False,
    no_replay: Annotated[
        bool, typer.Option("--no-replay", help="Skip the replay, and the compiler it needs.")
    ] = False,
    parser: options.Parser = "batched",
    max_duration_us: options.MaxDuration = MAX_DURATION_US,
    kernel_kind: options.KernelKinds = None,
    step_pattern: options.StepPattern = None,
) -> None:
    """Show where each rank's time went."""
    trace = options.load_trace(paths, parser, max_duration_us, kernel_kind, step_pattern)
    from hta_replay.report import summary, terminal

    print_summary(summary.analyze(trace, replay=not no_replay), terminal.analysis_screen, as_json)
