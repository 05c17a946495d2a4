"""Small flow files and fabrics."""

import numpy as np

from hta_replay.fabric.model import Cables, Hardware, NodeKind, wire


def simai_line(
    flow_id, src=0, dst=1, size=1000, *, prev=(), parents=(), layer=0, delay=0, conn="RING"
):
    """Without the last field if `delay` is None."""
    fields = [flow_id, src, dst, size, 0, 0, 1, conn, 0, 3, 1, 1, 100]
    fields += [len(prev), *prev, len(parents), *parents, 0, layer, 0, 3, 0]
    return " ".join(map(str, fields if delay is None else [*fields, delay]))


def simai_file(folder, *lines, count=None):
    path = folder / "flows.txt"
    path.write_text("\n".join([str(len(lines) if count is None else count), *lines, ""]))
    return path


def text_file(folder, text, name="flows.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def lists(listed, rows):
    return [listed.value[listed.row == row].tolist() for row in range(rows)]


def small_fabric():
    """GPUs 0 to 3 on switch 6, GPU 4 with no link, and NVSwitch 5 between GPUs 2 and 3."""
    kinds = np.array([NodeKind.GPU] * 5 + [NodeKind.NVSWITCH, NodeKind.SWITCH])
    cables = Cables(np.arange(4), 6, 400e9, 500), Cables([2, 3], 5, 2880e9, 25)
    return wire("small", Hardware("", 1, 1, 1, 400), kinds, *cables)
