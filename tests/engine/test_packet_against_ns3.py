import json
from pathlib import Path

import pandas as pd
import pytest

from hta_replay.engine.conf import NetworkConf, read_conf
from hta_replay.fabric.simai import read_topology
from hta_replay.flows.simulation import simulate

CASES = Path(__file__).parent / "ns3"


def differences(flows, topology, conf, expected):
    """The flows whose times are not ns-3's, and the counts of ECN marks and PFC pauses."""
    result = simulate(flows, read_topology(topology), conf=conf, model="packet")
    theirs = pd.read_csv(expected, index_col="flow_id").sort_index()
    ours = result.flows.set_index("flow_id")[theirs.columns].sort_index()
    wrong = ours.index[(ours != theirs).any(axis=1)].tolist()
    return wrong, result.links.ecn_marks.sum(), result.links.pfc_pauses.sum()


@pytest.mark.parametrize(
    ("case", "conf", "marks", "pauses"),
    [
        ("incast_8", NetworkConf(), 188, 0),
        ("pfc_incast_24", NetworkConf(buffer_mib=4), 934, 693),
        ("hpcc_incast_8", NetworkConf(congestion_control="hpcc"), 5, 0),
        ("deps_nvls_8", NetworkConf(), 0, 0),
    ],
)
def test_times_marks_and_pauses_are_those_of_ns3(case, conf, marks, pauses):
    found = differences(CASES / f"{case}.txt", CASES / "topology.txt", conf, CASES / f"{case}.csv")
    assert found == ([], marks, pauses)


def test_so_are_those_of_all_the_quick_reference_runs(shared):
    ours, theirs = {}, {}
    for path in sorted(shared.glob("ns3/*/meta.json")):
        meta, case = json.loads(path.read_text()), path.parent
        if meta["family"] != "heavy":
            conf = read_conf(shared / "ns3" / "conf" / meta["conf"])
            files = case / "flows.txt", case / "topology.txt"
            ours[case.name] = differences(*files, conf, case / "expected.csv")
            theirs[case.name] = [], meta["ecn_marks"], meta["pfc_pauses"]
    assert theirs
    assert ours == theirs
