import pytest

import hta_replay as hr
from hta_replay.collectives.match import match_collectives
from hta_replay.flows.expand import expand
from sample_traces.generator import Job, Recording


def flows_of(job, folder, gpus_per_host=8, recording=None):
    job.write(folder, recording)
    (run,) = match_collectives(hr.load(folder))
    flows = expand(run, run.calls, gpus_per_host)
    return flows.groupby(["source", "destination"])["bytes"].sum().to_dict()


def one_collective(operation):
    job = Job(ranks=4)
    for host in job.threads:
        job.world.call(host, operation, 1600)
    return job


@pytest.mark.parametrize(
    ("operation", "edge_bytes"),
    [("all_reduce", 2400), ("all_gather", 1200), ("reduce_scatter", 1200)],
)
@pytest.mark.parametrize("metadata", ["kernel_args", "input_dims"])
def test_a_ring_in_one_host(tmp_path, operation, edge_bytes, metadata):
    flows = flows_of(one_collective(operation), tmp_path, recording=Recording(metadata=metadata))
    assert flows == {(rank, (rank + 1) % 4): edge_bytes for rank in range(4)}


def test_rings_between_hosts_use_every_nic(tmp_path):
    inside, between = [(0, 1), (1, 0), (2, 3), (3, 2)], [(0, 2), (1, 3), (2, 0), (3, 1)]
    flows = flows_of(one_collective("all_reduce"), tmp_path, gpus_per_host=2)
    assert flows == dict.fromkeys(inside + between, 1200)


def test_a_broadcast_is_a_chain(tmp_path):
    assert flows_of(one_collective("broadcast"), tmp_path) == {(i, i + 1): 1600 for i in range(3)}


def test_all_to_all_is_pairwise_and_keeps_its_own_share(tmp_path):
    flows = flows_of(one_collective("all_to_all"), tmp_path)
    assert flows == {(a, b): 400 for a in range(4) for b in range(4) if a != b}


def test_a_send_and_its_receive_are_one_flow(tmp_path):
    job = Job(ranks=3)
    job.world.call(job.threads[2], "send", 1600, peer=0)
    job.world.call(job.threads[0], "recv", 1600, peer=2)
    job.threads[1].run("aten::mm", "gemm", us=1)
    assert flows_of(job, tmp_path) == {(2, 0): 1600}


def test_without_a_size_there_is_no_flow(tmp_path):
    recording = Recording(metadata="none")
    assert flows_of(one_collective("all_reduce"), tmp_path, recording=recording) == {}
