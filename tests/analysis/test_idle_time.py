import hta_replay as hr
from tests.builders import call, kernel, launch, load_ranks, step


def launched(at, start, duration, **more):
    """A launch of 5 us, and its kernel."""
    return [launch(at, 5, at), kernel("k", start, duration, correlation=at, **more)]


def causes(folder, events, stream=7):
    frame = hr.idle_time(load_ranks(folder, events)).query(f"stream == {stream}")
    return dict(zip(frame["cause"], frame["idle_us"], strict=True))


def test_a_gap_is_split_at_the_launch(tmp_path):
    events = [*launched(1, 10, 10), *launched(100, 108, 10), *launched(110, 120, 10)]
    assert causes(tmp_path, events) == {"host": 85, "launch": 3, "kernel_gap": 2}


def test_time_in_a_synchronising_call_has_its_own_cause(tmp_path):
    events = [*launched(1, 10, 10), call("cudaStreamSynchronize", 7, 23, 2), *launched(50, 55, 1)]
    assert causes(tmp_path, events) == {"host": 25, "host_sync": 10}


def test_queued_work_that_starts_as_another_streams_ends_waited_for_it(tmp_path):
    events = [*launched(1, 30, 10), *launched(7, 30, 470, stream=20), *launched(13, 502, 10)]
    assert causes(tmp_path, events) == {"other_stream": 462}


def test_a_long_gap_before_queued_work_is_not_guessed_at(tmp_path):
    assert causes(tmp_path, [*launched(1, 30, 10), *launched(7, 540, 10)]) == {"unknown": 500}


def test_a_side_stream_is_unused_while_the_host_feeds_others(tmp_path):
    main = [*launched(10, 15, 1), *launched(300, 305, 1), *launched(500, 505, 1)]
    side = [*launched(1, 10, 10, stream=20), *launched(510, 515, 10, stream=20)]
    assert causes(tmp_path, main + side, stream=20) == {"unused": 485, "host": 10}


def test_the_main_stream_waits_for_the_host_while_the_whole_device_does(tmp_path):
    # The host loads data until 1000, starts a copy that takes 8 us, and only then computes.
    events = [*launched(1, 10, 10), *launched(1000, 1005, 8, stream=20), *launched(1010, 1015, 1)]
    assert causes(tmp_path, events) == {"host": 995}


def test_overlapping_work_leaves_no_negative_gap(tmp_path):
    events = [kernel("long", 1, 100), kernel("inside", 10, 5), kernel("next", 104, 5)]
    assert causes(tmp_path, events) == {"kernel_gap": 3}


def test_equal_stream_numbers_on_two_devices_are_two_streams(tmp_path):
    events = [kernel("k", at, 1, device=device) for device, at in [(0, 1), (1, 3), (0, 6), (1, 13)]]
    frame = hr.idle_time(load_ranks(tmp_path, events))
    assert frame[["device", "idle_us"]].values.tolist() == [["0", 4], ["1", 9]]


def test_a_gap_belongs_to_the_step_of_the_work_that_ends_it(tmp_path):
    events = [step(1, 1, 49), step(2, 50, 99), *launched(2, 10, 10), *launched(100, 108, 10)]
    trace = load_ranks(tmp_path, events)
    parts = hr.idle_time(trace, by_step=True, detail=True)
    assert parts[["step", "start_us", "cause", "idle_us"]].values.tolist() == [
        [2, 19, "host", 85],
        [2, 19, "launch", 3],
    ]
    assert set(trace.events.loc[parts["event"], "correlation"]) == {100}
