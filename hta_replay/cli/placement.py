"""`hta-replay placement`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hta_replay.cli import options
from hta_replay.cli.output import print_summary

if TYPE_CHECKING:
    from rich.console import RenderableType

    from hta_replay.serving.deployment import Deployment

_RECIPE_HELP = "An srt-slurm recipe for vLLM; FILE:override_NAME picks one of its variants."
_LAUNCH_HELP = (
    "One process for each node (the default), or for each data-parallel rank with its devices "
    "masked. It overrules a recipe."
)
_FABRIC_HELP = "The machines, as in gb200-nvl72, for their NVLink domains. It overrules a recipe."


def _size(about: str, most: int | None = None) -> Any:
    return typer.Option(metavar="N", min=1, max=most, help=about)


def placement(
    recipe: Annotated[str | None, typer.Option(metavar="FILE", help=_RECIPE_HELP)] = None,
    dp: Annotated[int | None, _size("Data-parallel ranks.")] = None,
    tp: Annotated[int | None, _size("Tensor-parallel GPUs in each of them.")] = None,
    pp: Annotated[int | None, _size("Pipeline stages in each of them.")] = None,
    gpus_per_node: Annotated[int | None, _size("By default those of --fabric.", 1024)] = None,
    launch: Annotated[
        Literal["per-node", "per-gpu"] | None, typer.Option(help=_LAUNCH_HELP)
    ] = None,
    fabric: Annotated[str | None, typer.Option(metavar="F", help=_FABRIC_HELP)] = None,
    as_json: options.Json = False,
) -> None:
    """Describe and check how vLLM's ranks are launched and placed. Nothing is launched."""
    sized = bool(dp or tp or pp)
    if recipe is not None and (sized or gpus_per_node):
        raise typer.BadParameter("A recipe has its own --dp, --tp, --pp and --gpus-per-node.")
    if recipe is None and not sized:
        raise typer.BadParameter("Give --recipe FILE, or --dp N --gpus-per-node N.")
    if sized and not (gpus_per_node or fabric):
        raise typer.BadParameter("Give --gpus-per-node N, or --fabric F.")
    from hta_replay.fabric.placement import Placement, Worker
    from hta_replay.report.placement import summarize
    from hta_replay.serving.deployment import one_worker
    from hta_replay.serving.recipe import read_recipe

    if recipe is None:
        deployment = one_worker(Placement((Worker(dp or 1, tp or 1, pp or 1),), gpus_per_node))
    else:
        deployment = read_recipe(recipe)
    print_summary(summarize(_overruled(deployment, launch, fabric)), _screen, as_json)


def _overruled(
    deployment: "Deployment", launch: Literal["per-node", "per-gpu"] | None, fabric: str | None
) -> "Deployment":
    deployment = deployment.launched(launch) if launch else deployment
    return replace(deployment, fabric=fabric or deployment.fabric)


def _screen(summary: dict[str, Any]) -> Iterator["RenderableType"]:
    from hta_replay.report.placement import launch_screen, problems_screen

    yield from launch_screen(summary)
    yield from problems_screen(summary["problems"])
