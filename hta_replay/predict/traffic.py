"""A run's collectives as flows on a fabric, paced so that each takes its measured transfer time."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hta_replay.arrays import Flags, Floats, Ints
from hta_replay.collectives.match import Collectives
from hta_replay.fabric.build import build_fabric
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.presets import ETHERNET, Preset, preset_for
from hta_replay.fabric.routing import Routes, find_routes
from hta_replay.flows.expand import expand
from hta_replay.trace.kinds import Kind

# Below this size a collective's time is latency, which more bandwidth does not shorten.
LATENCY_BOUND_BYTES = 32 << 10
_MOST_GPUS_PER_HOST = 16
_HEADROOM = 1.000001  # so that rounding never makes a link at its measured peak a bottleneck


@dataclass(frozen=True, eq=False)
class Traffic:
    """`flows` adds to the flow records: `from_node`, `to_node`, `path_ns` and `bytes_per_ns`."""

    preset: Preset
    fabric: Fabric
    flows: pd.DataFrame
    follows_bandwidth: Flags  # by collective
    raised_links: int  # those on which the trace shows more than the preset's rate


def place_traffic(run: Collectives) -> Traffic:
    kind, size = run.table["kind"].to_numpy(), run.table["size_bytes"].to_numpy()
    # One fabric serves a run; beside NCCL, Gloo carries little but barriers.
    on_gloo = len(kind) > 0 and bool((kind == Kind.HOST_COMMUNICATION).all())
    preset = ETHERNET if on_gloo else _preset_of(run)
    carried = Kind.HOST_COMMUNICATION if on_gloo else Kind.COMMUNICATION
    flows = expand(run, run.calls[run.calls["kind"] == carried], preset.gpus_per_host)
    fabric, flows["from_node"], flows["to_node"] = _place(flows, preset)

    routes = find_routes(fabric, flows["from_node"].to_numpy(), flows["to_node"].to_numpy())
    collective = flows["collective"].to_numpy()
    sending_ns = np.maximum(run.table["transfer_ns"].to_numpy()[collective] - routes.latency_ns, 1)
    flows["path_ns"] = routes.latency_ns
    flows["bytes_per_ns"] = flows["bytes"] / sending_ns

    start_ns = run.table["arrival_ns"].to_numpy()[collective]
    peak = _peak_loads(fabric, routes, start_ns, sending_ns, flows["bytes_per_ns"].to_numpy())
    peak *= _HEADROOM
    raised = int(np.count_nonzero(peak > fabric.bytes_per_ns))
    capacity = np.maximum(peak, fabric.bytes_per_ns)
    if on_gloo and (size[collective] >= LATENCY_BOUND_BYTES).any():
        # Nothing names this network's speed, so the links are taken to have been full at the peak.
        capacity, raised = np.where(peak > 0, peak, capacity), 0
    alone = np.array([group.size == 1 for group in run.groups], dtype=bool)[run.table["group"]]
    alone &= ~np.array([group.assumed for group in run.groups], dtype=bool)[run.table["group"]]
    follows = ~(size < LATENCY_BOUND_BYTES) & ~alone & (kind != Kind.FUSED)
    return Traffic(preset, replace(fabric, bits_per_s=capacity * 8e9), flows, follows, raised)


def _preset_of(run: Collectives) -> Preset:
    metadata = [events.process.metadata for events in run.processes]
    preset = preset_for(metadata[0].device)
    ranks_on_host = Counter(each.host for each in metadata)
    if len(metadata) == run.world_size and "" not in ranks_on_host:
        per_host = max(ranks_on_host.values())
    else:
        per_host = metadata[0].devices_on_host
        # A process that sees one device has usually had the others hidden from it.
        per_host = per_host if per_host > 1 else preset.gpus_per_host
    return preset._replace(gpus_per_host=min(per_host, _MOST_GPUS_PER_HOST))


def _place(flows: pd.DataFrame, preset: Preset) -> tuple[Fabric, Ints, Ints]:
    """Consecutive ranks share a host. The fabric holds only the NVLink domains that flows touch."""
    domain, gpu = np.divmod(
        np.append(flows["source"], flows["destination"]), preset.gpus_per_domain
    )
    domains, place = np.unique(domain, return_inverse=True)
    nodes = place * preset.gpus_per_domain + gpu
    fabric = build_fabric(preset, max(len(domains), 1) * preset.hosts_per_domain)
    return fabric, nodes[: len(flows)], nodes[len(flows) :]


def _peak_loads(
    fabric: Fabric, routes: Routes, start_ns: Ints, duration_ns: Ints, rate: Floats
) -> Floats:
    """The most that each link carries at any moment, with every flow at its own even rate."""
    flow = routes.hop_flow
    link = np.tile(routes.hop_link, 2)
    change = np.append(-rate[flow], rate[flow])
    order = np.lexsort((np.append((start_ns + duration_ns)[flow], start_ns[flow]), link))
    peak = np.zeros(len(fabric.link_from))
    np.maximum.at(peak, link[order], np.cumsum(change[order]))  # each link's changes sum to 0
    return peak
