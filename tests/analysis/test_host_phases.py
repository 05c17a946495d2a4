"""`annotation_times` and `forward_backward`."""

import pytest

import hta_replay as hr
from tests.builders import annotation, kernel, launch, load_ranks, operator, step

ENGINE = "autograd::engine::evaluate_function: MmBackward0"


def work(name, at, device_us, kernel_name="k", tid=1):
    """An operator of 10 us, whose kernel runs long after the host is done."""
    return [
        operator(name, at, 10, tid=tid),
        launch(at + 2, 2, at, tid=tid),
        kernel(kernel_name, 10_000 + 100 * at, device_us, correlation=at),
    ]


TRAINING = [
    step(1, 100, 200),
    annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 100, 20),
    annotation("Optimizer.zero_grad#SGD.zero_grad", 120, 5),
    annotation("model", 130, 40),
    annotation("model", 135, 20),
    *work("aten::mm", 140, 100),
    *work("aten::relu", 160, 10),
    annotation("backward", 175, 60),
    *work(ENGINE, 180, 200, tid=2),
    *work(ENGINE, 220, 50, "ncclDevKernel_AllReduce", tid=2),
    *work("aten::norm", 240, 7),
    annotation("Optimizer.step#SGD.step", 260, 30),
    *work("aten::add_", 270, 30),
    kernel("early", 50, 3),
]


def test_device_work_counts_under_the_annotations_that_launched_it(tmp_path):
    frame = hr.annotation_times(load_ranks(tmp_path, TRAINING))
    assert frame.loc[:3, "name":].values.tolist() == [
        ["ProfilerStep", 1, 200, 6, 397, 50],
        ["backward", 1, 60, 2, 250, 50],  # launched by the autograd thread
        ["model", 1, 40, 2, 110, 0],  # not twice where it nests in itself
        ["Optimizer.step#SGD.step", 1, 30, 1, 30, 0],
    ]


def test_an_annotation_does_not_get_an_unrelated_threads_work(tmp_path):
    events = [annotation("mine", 1, 100), *work("aten::mm", 10, 5), *work("aten::to", 30, 9, tid=3)]
    assert hr.annotation_times(load_ranks(tmp_path, events))["device_us"].item() == 5


def test_rounding_neither_hides_a_step_nor_doubles_a_nested_name(tmp_path):
    events = [step(1, 1, 101), step(2, 101, 100), annotation("a", 10, 20), annotation("a", 15, 16)]
    frame = hr.annotation_times(load_ranks(tmp_path, events))
    assert frame[["name", "count"]].values.tolist() == [["ProfilerStep", 2], ["a", 1]]


def test_the_phases_of_a_step(tmp_path):
    trace = load_ranks(tmp_path, TRAINING)
    assert hr.forward_backward(trace).loc[:, "phase":"comm_us"].values.tolist() == [
        ["data_loading", 20, 0, 0, 0],
        ["forward", 55, 2, 110, 0],
        ["backward", 50, 2, 250, 50],
        ["optimizer", 35, 1, 30, 0],
        ["other", 40, 1, 7, 0],
        ["unknown", 0, 1, 3, 0],
    ]
    steps = hr.forward_backward(trace, by_step=True).groupby("step")[["host_us", "device_us"]]
    assert steps.sum().reset_index().values.tolist() == [[-1, 0, 3], [1, 200, 397]]


def host_times(folder, events):
    frame = hr.forward_backward(load_ranks(folder, events))
    return dict(zip(frame["phase"], frame["host_us"], strict=True))


def test_each_of_several_accumulated_passes_has_its_forward(tmp_path):
    events = [operator("aten::mm", at, 10) for at in (10, 50)]
    events += [operator(ENGINE, at, 20, tid=2) for at in (25, 65)]
    assert host_times(tmp_path, events) == {"forward": 35, "backward": 40}


def test_ddps_wait_for_its_buckets_is_part_of_backward(tmp_path):
    events = [
        operator("aten::mm", 10, 10),
        operator(ENGINE, 20, 20),
        operator("aten::as_strided", 500, 1),
        operator("torch.distributed.ddp.reducer::copy_bucket_to_grad", 502, 8),
    ]
    assert host_times(tmp_path, events) == {"forward": 10, "backward": 490}


def test_on_a_slow_network_the_real_backward_pass_is_the_longest(shared):
    frame = hr.forward_backward(hr.load(shared / "traces/gloo/mlp_2ranks_100mbit"))
    phases = frame.groupby("phase")["host_us"].sum()
    assert phases["backward"] > 0.8 * phases.sum()


def test_inference_has_no_phases(tmp_path):
    with pytest.raises(hr.InputError, match="no backward pass"):
        hr.forward_backward(load_ranks(tmp_path, work("aten::mm", 1, 1)))
