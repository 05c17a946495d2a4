import hta_replay as hr
from tests.builders import annotation, kernel, load_ranks, operator, step, write_trace


def test_steps_come_in_order_of_rank_and_number(tmp_path):
    trace = load_ranks(tmp_path, [step(10, 50, 7.125), step(9, 1, 40)], [step(9, 2, 41)])
    assert hr.iteration_times(trace).to_dict("list") == {
        "run": [0, 0, 0],
        "rank": [0, 0, 1],
        "step": [9, 10, 9],
        "duration_us": [40, 7.125, 41],
    }


def test_only_the_hosts_marks_are_steps(tmp_path):
    events = [
        operator("ProfilerStep#3", 1, 10),  # as old traces file it
        kernel("ProfilerStep#3", 2, 20, cat="gpu_user_annotation"),
        annotation("ProfilerStep#3 data", 3, 1),
    ]
    assert hr.iteration_times(load_ranks(tmp_path, events)).values.tolist() == [[0, 0, 3, 10]]


def test_two_runs_keep_their_own_steps(tmp_path):
    write_trace(tmp_path / "a.json", [step(1, 900, 5)])
    write_trace(tmp_path / "b.json", [step(1, 1, 6)])
    assert hr.iteration_times(hr.load(tmp_path)).values.tolist() == [[0, 0, 1, 6], [1, 0, 1, 5]]


def test_a_trace_without_steps_gives_an_empty_table(tmp_path):
    steps = hr.iteration_times(load_ranks(tmp_path, [kernel("k", 1, 1)]))
    assert steps.to_dict("list") == {"run": [], "rank": [], "step": [], "duration_us": []}
