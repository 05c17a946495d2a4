import gzip
import json
from dataclasses import replace

import pytest

import hta_replay as hr
from sample_traces.generator import DdpJob, Job, Recording
from sample_traces.generator.__main__ import SAMPLE, SAMPLE_FOLDER, SERVER, SERVER_FOLDER

MB = 1_000_000


def times(event):
    return event.start.ns / 1000, event.end.ns / 1000


def written(folder, category, rank=0):
    content = json.loads(gzip.decompress((folder / f"rank{rank}.json.gz").read_bytes()))
    return [event for event in content["traceEvents"] if event["cat"] == category]


def test_a_kernel_waits_for_its_launch_and_for_its_stream():
    job = Job()
    (host,) = job.threads
    with host.step(1):
        first = host.launch("a", 100)  # the call runs from 1 to 5, then 2 of latency
        second = host.launch("b", 50)
        beside = host.launch("c", 10, stream=20)
        host.sync_device()
    truth = job.simulate()
    assert [times(first), times(second), times(beside)] == [(7, 107), (108, 158), (15, 25)]
    assert truth.ranks[0].steps_us == {1: 158 + 2 + 1}
    assert (truth.span_us, truth.ranks[0].compute_us) == (151, 150)


def test_an_event_stands_only_for_the_work_before_its_record():
    job = Job()
    (host,) = job.threads
    host.launch("a", 100)
    event = host.record()
    host.launch("later", 1000)
    host.wait_event(event, stream=20)
    waiting = host.launch("b", 10, stream=20)
    host.sync_event(event)
    after_sync = host.launch("c", 10, stream=21)
    job.simulate()
    assert times(waiting) == (107, 117)
    assert times(after_sync) == (106 + 2 + 4 + 2, 124)


def test_a_blocking_copy_holds_the_host():
    job = Job()
    (host,) = job.threads
    host.launch("a", 100)
    copy = host.copy("DtoH", 4096, us=10, blocking=True)
    job.simulate()
    assert (times(copy), times(copy.launch)) == ((107, 117), (4, 119))


def test_a_collective_transfers_once_the_last_rank_is_there():
    job = Job(ranks=2, bus_gb_per_s=10)
    for host in job.threads:
        host.launch("before", 100 + 200 * host.rank)
        work = job.world.call(host, "all_reduce", 5 * MB)
        host.launch("beside", 50)
        work.wait(host)
        after = host.launch("after", 10)
    truth = job.simulate()
    (collective,) = truth.collectives
    assert (collective.transfer_us, collective.waiting_us) == (500, {0: 200, 1: 0})
    assert times(after) == (307 + 500 + 1, 818)
    assert [rank.exposed_comm_us for rank in truth.ranks] == [650, 450]


@pytest.mark.parametrize(
    ("operation", "transfer_us"),
    [
        ("all_reduce", 605),
        ("all_gather", 305),
        ("reduce_scatter", 305),
        ("all_to_all", 305),
        ("broadcast", 405),
    ],
)
def test_a_transfer_takes_the_latency_and_the_bytes_on_a_ring_edge(operation, transfer_us):
    job = Job(ranks=4, bus_gb_per_s=10, latency_us=5)
    for host in job.threads:
        job.world.call(host, operation, 4 * MB, asynchronous=False)
    assert job.simulate().collectives[0].transfer_us == transfer_us


def test_a_send_meets_its_receive(tmp_path):
    job = Job(ranks=4, bus_gb_per_s=10)
    odd = job.group("odd", [1, 3])
    odd.call(job.threads[3], "send", MB, peer=1)
    job.threads[1].pause(40)
    odd.call(job.threads[1], "recv", MB, peer=3)
    (send,) = job.write(tmp_path).collectives
    assert (send.ranks, send.transfer_us, send.waiting_us) == ((3, 1), 100, {3: 40, 1: 0})
    assert written(tmp_path, "user_annotation", rank=3)[0]["name"] == "nccl:send 1->0"
    assert written(tmp_path, "kernel", rank=1)[0]["args"]["Src Rank"] == 3


def test_a_job_that_would_hang_is_refused():
    job = Job(ranks=2)
    job.world.call(job.threads[0], "send", MB, peer=1, asynchronous=False)
    with pytest.raises(ValueError, match="never join"):
        job.simulate()
    job.world.call(job.threads[1], "send", MB, peer=0, asynchronous=False)
    for host in job.threads:
        job.world.call(host, "recv", MB, peer=1 - host.rank, asynchronous=False)
    with pytest.raises(ValueError, match="deadlocks"):
        job.simulate()


def test_a_graph_is_one_call_without_metadata(tmp_path):
    job = Job(ranks=2)
    for host in job.threads:
        with host.graph():
            host.run("aten::mm", "gemm", 100)
            job.world.call(host, "all_reduce", MB).wait(host)
            host.run("aten::mm", "gemm", 100)
    assert job.write(tmp_path).span_us == 100 + 1 + 10 + 1 + 100
    (call,) = written(tmp_path, "cuda_runtime")
    kernels = [kernel["args"] for kernel in written(tmp_path, "kernel")]
    assert [args["correlation"] for args in kernels] == [call["args"]["correlation"]] * 3
    assert not any("Collective name" in args for args in kernels)
    assert not written(tmp_path, "cpu_op")


def test_faster_kernels_help_only_a_gpu_bound_job():
    def ratio(job):
        return replace(job, compute_scale=0.5).simulate().step_us / job.simulate().step_us

    assert ratio(DdpJob(ranks=1)) == pytest.approx(0.5, abs=0.01)
    assert ratio(DdpJob(ranks=1, host_us=2000, loss_sync=False)) == 1


def test_overlap_hides_all_but_the_last_bucket():
    for overlap, exposed_us in [(True, 2000), (False, 4000)]:
        truth = DdpJob(steps=1, overlap=overlap).simulate()
        assert truth.ranks[0].exposed_comm_us == pytest.approx(exposed_us, abs=5)


def test_jitter_stays_with_its_kernel(tmp_path):
    def durations(job):
        job.write(tmp_path)
        return [k["dur"] for k in written(tmp_path, "kernel") if "nccl" not in k["name"]]

    job = DdpJob(jitter=0.1)
    assert durations(job) == durations(replace(job, ranks=3, overlap=False, bus_gb_per_s=5))
    assert durations(job) != durations(replace(job, seed=1))


@pytest.mark.parametrize("metadata", ["kernel_args", "input_dims", "none"])
def test_sizes_are_recorded_only_where_asked(tmp_path, metadata):
    DdpJob(recording=Recording(metadata=metadata)).write(tmp_path)
    for category, key, form in [
        ("kernel", "In msg nelems", "kernel_args"),
        ("user_annotation", "Input Dims", "input_dims"),
    ]:
        assert any(key in e["args"] for e in written(tmp_path, category)) == (metadata == form)
    assert not written(tmp_path, "cuda_sync")


def test_sync_events_name_the_record_they_wait_for(tmp_path):
    job = Job()
    (host,) = job.threads
    host.launch("a", 100)
    host.wait_event(host.record(), stream=20)
    host.launch("b", 10, stream=20)
    job.write(tmp_path, Recording(cuda_sync=True))
    (wait,) = (event["args"] for event in written(tmp_path, "cuda_sync"))
    record = written(tmp_path, "cuda_runtime")[1]["args"]
    assert (wait["stream"], wait["wait_on_stream"]) == (20, 7)
    assert wait["wait_on_cuda_event_record_corr_id"] == record["correlation"]


def test_each_host_has_its_own_clock(tmp_path):
    DdpJob(gpus_per_host=1, recording=Recording(clock_offsets_us=(0, -250))).write(tmp_path)
    first, second = (written(tmp_path, "kernel", rank)[0]["ts"] for rank in (0, 1))
    assert second - first == -250


def test_a_profile_begun_in_mid_run_starts_with_kernels_that_have_no_launch(tmp_path):
    truth = DdpJob(mid_run=True).write(tmp_path)

    def unlaunched(rank):
        calls = {call["args"]["correlation"] for call in written(tmp_path, "cuda_runtime", rank)}
        return sum(k["args"]["correlation"] not in calls for k in written(tmp_path, "kernel", rank))

    assert unlaunched(0) > unlaunched(1) > 0
    assert list(truth.collectives[0].waiting_us) == [0]


@pytest.mark.parametrize(
    "job",
    [
        SAMPLE,
        DdpJob(host_us=2000, overlap=False, loss_sync=False, recording=Recording(metadata="none")),
        DdpJob(
            ranks=4,
            gpus_per_host=2,
            jitter=0.1,
            mid_run=True,
            recording=Recording(cuda_sync=True, clock_offsets_us=(0, 1234.567)),
        ),
    ],
)
def test_the_analyses_find_the_truth(tmp_path, job):
    truth = job.write(tmp_path)
    trace = hr.load(tmp_path)
    breakdown, steps = hr.breakdown(trace), hr.iteration_times(trace)
    for column in ["span_us", "compute_us", "comm_us", "exposed_comm_us", "memory_us"]:
        assert list(breakdown[column]) == [getattr(rank, column) for rank in truth.ranks]
    assert list(zip(steps["step"], steps["duration_us"], strict=True)) == [
        step for rank in truth.ranks for step in rank.steps_us.items()
    ]


@pytest.mark.parametrize(("job", "bundled"), [(SAMPLE, SAMPLE_FOLDER), (SERVER, SERVER_FOLDER)])
def test_the_bundled_sample_is_what_the_generator_writes(tmp_path, job, bundled):
    def contents(folder):
        return {path.name: gzip.decompress(path.read_bytes()) for path in folder.glob("*.gz")}

    job.write(tmp_path)
    up_to_date = contents(bundled) == contents(tmp_path)  # spares pytest a huge diff
    assert up_to_date, "run `python -m sample_traces.generator`"
    assert sum(path.stat().st_size for path in bundled.iterdir()) < 150_000
