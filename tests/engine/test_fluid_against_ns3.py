import json

import pandas as pd
import pytest

from benchmarks.against_ns3 import compare


@pytest.fixture(scope="module")
def cases(shared):
    metas = sorted(shared.glob("ns3/*/meta.json"))
    table = pd.DataFrame(compare(meta.parent, "fluid") for meta in metas)
    return table.assign(marks=[json.loads(meta.read_text())["ecn_marks"] for meta in metas])


def test_lone_flows_are_within_a_thousandth(cases):
    assert cases[cases["family"] == "lone"]["flow_worst"].max() <= 0.1


def test_makespans_are_within_2_percent_on_average_and_7_at_worst(cases):
    errors = cases[cases["dcqcn"]]["makespan"]
    assert errors.mean() <= 2
    assert errors.max() <= 7


def test_runs_that_ns3_marks_or_that_are_far_off_get_a_caution(cases):
    differs = (cases["marks"] > 0) | (cases["flow_mean"] > 5) | (cases["makespan"] > 2)
    assert differs.any()
    assert cases[differs & ~cases["cautioned"]]["case"].tolist() == []


def test_runs_that_are_right_get_none(cases):
    right = (cases["marks"] == 0) & (cases["flow_p99"] < 5)
    assert right.any()
    assert cases[right & cases["cautioned"]]["case"].tolist() == []
