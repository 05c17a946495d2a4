"""`hta-replay replay`."""

from typing import Annotated

import typer

from hta_replay.cli import options
from hta_replay.cli.output import print_summary
from hta_replay.trace.defaults import MAX_DURATION_US

_SCALE_HELP = (
    "Multiply the duration of the kernels and operators in whose name REGEX is found. "
    "Begin it with kernel: or op: for only one of the two. Repeatable."
)


def replay(
    paths: options.Paths,
    as_json: options.Json = False,
    bandwidth: Annotated[
        str, typer.Option(metavar="FACTOR", help="Multiply the speed of every link, as in 2x.")
    ] = "1x",
    scale: Annotated[
        list[str] | None, typer.Option(metavar="REGEX=FACTOR", help=_SCALE_HELP)
    ] = None,
    parser: options.Parser = "batched",
    max_duration_us: options.MaxDuration = MAX_DURATION_US,
    kernel_kind: options.KernelKinds = None,
) -> None:
    """Predict the step time with other kernel speeds or bandwidth."""
    link_factor = options.factor(bandwidth, "--bandwidth")
    if not link_factor:
        raise typer.BadParameter("It must be above 0.", param_hint="--bandwidth")
    factors: dict[str, float] = {}
    for text in scale or []:
        pattern, value = options.pattern_and_value(text, "--scale", "gemm=0.5")
        factors[pattern] = factors.get(pattern, 1) * options.factor(value, "--scale")
    trace = options.load_trace(paths, parser, max_duration_us, kernel_kind)
    from hta_replay import replay
    from hta_replay.report import summary, terminal

    predicted = replay(trace, bandwidth=link_factor, scale=factors)
    print_summary(summary.compare(trace, predicted), terminal.replay_screen, as_json)
