"""What `--fabric` names: a preset or a file, with options after a colon."""

import os
from dataclasses import replace
from pathlib import Path

from hta_replay.errors import InputError
from hta_replay.fabric.files import errors_about
from hta_replay.fabric.model import Fabric
from hta_replay.fabric.options import Options, checked, preset_fabric, split_options
from hta_replay.fabric.presets import PRESETS
from hta_replay.fabric.simai import read_topology


def open_fabric(spec: str | os.PathLike[str], gpus: int | None = None) -> Fabric:
    """A fabric with at least `gpus` GPUs. A preset of no stated size grows to fit them."""
    name, _, options = os.fspath(spec).strip().partition(":")
    if isinstance(spec, str) and name.lower() in PRESETS:
        with errors_about(spec):
            fabric = preset_fabric(name, checked(split_options(options), Options), gpus)
        return replace(fabric, name=spec.strip())
    fabric = read_topology(Path(spec))
    if gpus and len(fabric.gpu_nodes) < gpus:
        raise InputError(f"{spec}: It has {len(fabric.gpu_nodes):,} GPUs, and {gpus:,} are needed.")
    return fabric
