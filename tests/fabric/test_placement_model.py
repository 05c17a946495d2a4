import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hta_replay.errors import InputError
from hta_replay.fabric.placement import Placement, Worker, parse_placement


def test_tensor_parallel_ranks_lie_inside_a_data_parallel_one():
    (slots,) = parse_placement("tp=2,gpus_per_node=4", 8).slots(4, 72)
    assert slots.dp_rank.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert slots.node.tolist() == slots.process.tolist() == [0] * 4 + [1] * 4
    assert slots.device.tolist() == slots.ordinal.tolist() == [0, 1, 2, 3] * 2


def test_a_launch_per_gpu_changes_the_ordinals_and_not_the_gpus():
    (slots,) = parse_placement("launch=per-gpu", 8).slots(4, 72)
    assert slots.process.tolist() == list(range(8))
    assert slots.device.tolist() == [0, 1, 2, 3] * 2
    assert not slots.ordinal.any()


def test_ranks_become_gpus_of_a_fabric_that_grows_to_fit():
    fabric, gpus = parse_placement("gpus-per-node=2,first_node=1", 4).on("dgx-h100")
    assert gpus.tolist() == [8, 9, 16, 17]
    assert len(fabric.gpu_nodes) == 24


def test_a_worker_can_lie_across_two_racks():
    (slots,) = parse_placement("first_node=17", 8).slots(4, 72)
    assert slots.domain.tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("starts, first", [("beside", 2), ("node", 4), ("domain", 72)])
def test_decode_stands_beside_prefill(starts, first):
    workers = Worker(2, role="prefill"), Worker(2, role="decode", starts=starts)
    assert Placement(workers, chosen=1).on("gb200-nvl72")[1].tolist() == [first, first + 1]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("tp=3", "does not divide the job's 8"),
        ("launch=each", "per-node, per-gpu"),
        ("dp=0", "dp is '0'"),
        ("nodes=2", "no option 'nodes'"),
        ("dp=100000,tp=100000", "HTA_REPLAY_MAX_GPUS"),
        ("gpus_per_node=8", "the fabric has 4"),
    ],
)
def test_a_wrong_placement_says_why(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_placement(text, 8).on("gb200-nvl72")


SIZE = st.integers(1, 9)


@given(st.lists(st.tuples(SIZE, SIZE, st.integers(1, 2)), min_size=1, max_size=5), SIZE)
def test_no_gpu_has_two_ranks_and_no_replica_is_split_without_need(sizes, per_node):
    workers = [Worker(*each) for each in sizes]
    every = Placement(tuple(workers), per_node).slots(per_node, per_node)
    gpus = np.concatenate([slots.node * per_node + slots.device for slots in every])
    assert (np.diff(gpus) > 0).all()
    for worker, slots in zip(workers, every, strict=True):
        nodes = np.ptp(slots.node.reshape(worker.dp, -1), axis=1) + 1
        assert (nodes == -(-worker.replica_gpus // per_node)).all()
