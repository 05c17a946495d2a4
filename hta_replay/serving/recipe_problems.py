"""What is wrong with a recipe that is valid: its keys don't fit together."""

from collections.abc import Iterator

from hta_replay.fabric.placement import Placement
from hta_replay.serving.recipe_keys import SIZES, RoleKeys


def misfits(placement: Placement, roles: dict[str, RoleKeys], nodes: int) -> Iterator[str]:
    for worker in (each for each in placement.workers if not each.number):
        if worker.gpus != worker.reserved:
            keys = roles[worker.role]
            sizes = " x ".join(
                f"{key} {getattr(worker, size)}"
                for size, key in SIZES.items()
                if size in ("dp", "tp") or getattr(worker, size) > 1
            )
            yield (
                f"{worker.role}: {sizes} is {worker.gpus} GPUs, but a worker has "
                f"{worker.reserved}. Fix: make the sizes in {keys.args.key} and {keys.gpus.key} "
                "agree."
            )
    per_node = placement.gpus_per_node or 1
    needed = int(placement.slots(per_node, per_node)[-1].node[-1]) + 1
    if needed > nodes:
        named = " or ".join(keys.nodes.key for keys in roles.values())
        yield (
            f"The workers need {needed:,} nodes of {per_node} GPUs, and the recipe has {nodes:,}. "
            f"Fix: raise {named}, or use fewer or smaller workers."
        )


def clashes(placement: Placement, roles: dict[str, RoleKeys], one_server: bool) -> Iterator[str]:
    """Flags that srt-slurm hands to every process as they are, beside those that it works out."""
    for worker in (each for each in placement.workers if not each.number):
        rank, external, hybrid = (
            roles[worker.role].args.child(f"data-parallel-{name}")
            for name in ("rank", "external-lb", "hybrid-lb")
        )
        effects = {
            f"{rank.key} gives every process the same rank": rank.value is not None,
            f"vLLM refuses {external.key} beside the hybrid load balancing of a launch per node": (
                external.flag() and placement.launch == "per-node" and not one_server
            ),
            f"vLLM refuses {hybrid.key} on the headless nodes that this frontend.type starts": (
                hybrid.flag() and one_server and worker.gpus > (placement.gpus_per_node or 1)
            ),
        }
        yield from (f"{worker.role}: {each}. Fix: remove it." for each in effects if effects[each])
