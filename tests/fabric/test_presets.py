import numpy as np
import pytest

from hta_replay.fabric.build import build_fabric
from hta_replay.fabric.presets import ETHERNET, preset_for
from hta_replay.fabric.routing import find_routes


def rates_on_path(fabric, source, destination):
    routes = find_routes(fabric, np.array([source]), np.array([destination]))
    return fabric.bytes_per_ns[routes.hop_link].tolist()


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "dgx-a100"),
        ("NVIDIA H100 80GB HBM3", "dgx-h100"),
        ("NVIDIA H100 PCIe", "pcie"),
        ("NVIDIA B200", "dgx-b200"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("", "pcie"),
    ],
)
def test_the_device_names_the_preset(device, name):
    assert preset_for(device).name == name


def test_traffic_takes_nvlink_in_a_host_a_rail_between_hosts_and_the_spine_between_rails():
    fabric = build_fabric(preset_for("H100"), hosts=2)
    assert rates_on_path(fabric, 0, 7) == [450, 450]
    assert rates_on_path(fabric, 3, 11) == [50, 50]
    assert rates_on_path(fabric, 3, 12) == [50, 100, 100, 50]


def test_a_mesh_gives_each_pair_one_link():
    assert rates_on_path(build_fabric(preset_for("MI300X"), hosts=1), 6, 1) == [64]


def test_ethernet_hosts_meet_at_one_switch():
    assert rates_on_path(build_fabric(ETHERNET, hosts=3), 2, 0) == [1.25, 1.25]
