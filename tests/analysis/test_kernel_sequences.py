import pytest

import hta_replay as hr
from tests.builders import annotation, kernel, launch, load_ranks, operator


def linear(at, names):
    events = [operator("aten::linear", at, 20), operator("aten::addmm", at + 1, 18)]
    for start, name in enumerate(names, at + 2):
        events += [launch(start, 1, start), kernel(name, 1000 + 2 * start, 2, correlation=start)]
    return events


@pytest.fixture
def trace(tmp_path):
    calls = [*linear(10, "abc"), *linear(40, "cba"), *linear(70, "abc"), *linear(100, "ab")]
    return load_ranks(tmp_path, [annotation("block", 5, 60), *calls])


def test_series_differ_by_order_and_count_under_the_outermost_operator(trace):
    assert hr.kernel_sequences(trace).loc[:, "operator":].values.tolist() == [
        ["aten::linear", 3, 2, 12, 40, "a | b | c"],
        ["aten::linear", 3, 1, 6, 20, "c | b | a"],
    ]


def test_a_pattern_picks_inner_operators_or_annotations(trace):
    inner = hr.kernel_sequences(trace, operator="add+mm", min_length=2)
    assert inner["host_us"].tolist() == [36, 18, 18]
    assert hr.kernel_sequences(trace, operator="block")["kernels"].item() == " | ".join("abccba")


def test_an_empty_result_says_why(trace):
    frame = hr.kernel_sequences(trace, min_length=4)
    assert frame.empty
    assert "4 or more kernels" in frame.attrs["assumptions"][0]


@pytest.mark.parametrize(("pattern", "said"), [("conv", "'conv'"), ("(", "regular expression")])
def test_a_pattern_that_finds_nothing_is_refused(trace, pattern, said):
    with pytest.raises(hr.InputError, match=said):
        hr.kernel_sequences(trace, operator=pattern)
