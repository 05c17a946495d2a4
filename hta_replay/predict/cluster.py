"""The fabric that a run was probably recorded on."""

from collections import Counter
from collections.abc import Sequence

from hta_replay.collectives.match import Collectives
from hta_replay.fabric.presets import ETHERNET, preset_for
from hta_replay.flows.batches import Batch, on_gloo
from hta_replay.trace.kinds import Kind

_MOST_GPUS_PER_HOST = 16


def guess_fabric(run: Collectives) -> str:
    """A preset, from the device's name. Consecutive ranks are taken to share a host."""
    if on_gloo(run):
        return ETHERNET.name
    metadata = [events.process.metadata for events in run.processes]
    preset = preset_for(metadata[0].device or ("MI300X" if _on_rocm(run) else ""))
    ranks_on_host = Counter(each.host for each in metadata)
    all_seen = len(metadata) == run.world_size and "" not in ranks_on_host
    if all_seen and len(ranks_on_host) > 1:
        per_host = max(ranks_on_host.values())
    else:
        # A process that sees one device has usually had the others hidden from it.
        seen = metadata[0].devices_on_host
        per_host = max(seen if seen > 1 else preset.gpus_per_host, run.world_size * all_seen)
    per_host = min(per_host, _MOST_GPUS_PER_HOST)
    return preset.name + f":gpus_per_node={per_host}" * (per_host != preset.gpus_per_host)


def _on_rocm(run: Collectives) -> bool:
    events = run.processes[0]
    return len(events.named(lambda name: name.startswith("hip"), Kind.API_CALL)) > 0


def gpus_needed(batches: Sequence[Batch]) -> int:
    return max((int(batch.ranks.max()) + 1 for batch in batches), default=1)
