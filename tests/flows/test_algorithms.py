import itertools

import numpy as np
import pytest

from hta_replay.errors import InputError
from hta_replay.fabric.resolve import open_fabric
from hta_replay.flows.algorithms import ALGORITHMS, flow_count, pattern
from hta_replay.flows.pattern import Connection
from hta_replay.flows.trees import double_binary_tree

GROUPS = {
    "one host": ("dgx-h100", range(8)),
    "a pair": ("dgx-h100", [3, 5]),
    "two hosts": ("dgx-h100", range(16)),
    "five hosts": ("dgx-h100:gpus_per_node=4", range(20)),
    "one a host": ("dgx-h100", range(2, 56, 8)),
    "strided": ("dgx-h100", range(1, 24, 2)),
    "uneven, unsorted": ("dgx-h100", [17, 0, 1, 2, 9, 16, 20, 23, 22]),
    "domains of two hosts": ("gb200-nvl72:gpus_per_domain=8", range(20)),
    "a mesh": ("mi300x", range(8)),
    "part of a mesh": ("mi300x", range(5)),
    "meshes": ("mi300x", range(24)),
    "no local links": ("ethernet", range(6)),
}
METHODS = [(op, name) for op, names in ALGORITHMS.items() for name in names]
COLLECTIVES = [m for m in METHODS if m[0] not in ("send", "recv", "send_recv", "barrier")]


def make(operation, algorithm, spec, ranks, stepwise=False, **options):
    ranks = np.array(ranks)
    fabric = open_fabric(spec, int(ranks.max()) + 1)
    made = pattern(operation, algorithm, ranks, fabric, stepwise=stepwise, **options)
    most = flow_count(operation, algorithm, ranks, fabric, stepwise=stepwise, **options)
    assert len(made.source) <= most
    return made


def runnable(group, methods):
    spec, ranks = GROUPS[group]
    switched = spec not in ("mi300x", "ethernet")
    for operation, algorithm in methods:
        if algorithm.startswith("nvls") and not switched:
            continue
        if algorithm != "nvls" or max(ranks) < 8:
            yield operation, algorithm, spec, list(ranks)


def sent(made, rows=slice(None)):
    return np.bincount(made.source[rows], made.share[rows])


def pairs(made):
    totals = {}
    for source, destination, share in zip(made.source, made.destination, made.share, strict=True):
        totals[source, destination] = totals.get((source, destination), 0) + share
    return totals


def heard_from(made, ranks):
    """For each rank: the ranks whose data can have reached it along the parent edges."""
    carries = [{source} & set(ranks) for source in made.source.tolist()]
    for child, parent in sorted(zip(made.child.tolist(), made.parent.tolist(), strict=True)):
        if made.destination[parent] == made.source[child]:
            carries[child] |= carries[parent]
    heard = {rank: {rank} for rank in ranks}
    for destination, sources in zip(made.destination.tolist(), carries, strict=True):
        heard.get(destination, set()).update(sources)
    return heard


@pytest.mark.parametrize("switch_ends", [True, False])
@pytest.mark.parametrize("group", GROUPS)
def test_every_rank_gets_its_result_through_the_parent_edges(group, switch_ends):
    for operation, algorithm, spec, ranks in runnable(group, COLLECTIVES):
        root = ranks[1]
        options = {"root": root, "switch_ends": switch_ends, "size_bytes": 1 << 20}
        made = make(operation, algorithm, spec, ranks, stepwise=True, **options)
        assert (made.parent < made.child).all()
        assert (made.source != made.destination).all()
        assert switch_ends or {*made.source, *made.destination} == set(ranks)
        heard = heard_from(made, ranks)
        receivers = [root] if operation in ("reduce", "gather") else ranks
        senders = {root} if operation in ("broadcast", "scatter") else set(ranks)
        assert all(heard[rank] >= senders for rank in receivers), (operation, algorithm)


@pytest.mark.parametrize("group", ["one host", "one a host", "a mesh", "part of a mesh"])
def test_both_forms_move_the_same_bytes(group):
    for method in runnable(group, COLLECTIVES):
        pipelined = make(*method)
        assert len(pipelined.parent) == 0
        assert pairs(make(*method, stepwise=True)) == pytest.approx(pairs(pipelined)), method


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize(("operation", "laps"), [("all_reduce", 2), ("reduce_scatter", 1)])
def test_rings_share_an_edge_between_the_nics_and_keep_to_rails(operation, laps, stepwise):
    made = make(operation, "ring", "dgx-h100", range(24), stepwise)
    leaves = made.source // 8 != made.destination // 8
    assert sent(made, leaves) == pytest.approx(np.full(24, laps * 23 / 24 / 8))
    assert (made.source[leaves] % 8 == made.destination[leaves] % 8).all()
    assert sent(made)[:16] == pytest.approx(np.full(16, laps * 23 / 24))


@pytest.mark.parametrize("stepwise", [False, True])
def test_rings_load_every_link_of_a_mesh_alike(stepwise):
    expected = dict.fromkeys(itertools.permutations(range(8), 2), 1.75 / 7)
    made = make("all_reduce", "ring", "mi300x", range(8), stepwise)
    assert pairs(made) == pytest.approx(expected)
    made = make("all_gather", "ring", "mi300x", range(16), stepwise)
    assert list(pairs(made).values()) == pytest.approx([15 / 16 / 8] * 128)


def test_the_two_trees():
    assert double_binary_tree(6).tolist() == [[-1, 2, 4, 2, 0, 4], [1, 5, 3, 1, 3, -1]]
    assert double_binary_tree(5).tolist() == [[-1, 2, 4, 2, 0], [1, -1, 3, 0, 3]]


@pytest.mark.parametrize("algorithm", ["tree", "nvls_tree"])
@pytest.mark.parametrize(("hosts", "most"), [(2, 1), (8, 2), (12, 2)])
def test_a_host_in_the_trees_sends_at_most_twice_the_buffer(algorithm, hosts, most):
    made = make("all_reduce", algorithm, "dgx-h100", range(8 * hosts))
    between_gpus = np.maximum(made.source, made.destination) < 8 * hosts
    by_nic = sent(made, between_gpus & (made.source // 8 != made.destination // 8))
    assert by_nic.max() == pytest.approx(most / 8)
    assert by_nic.sum() == pytest.approx(2 * (hosts - 1))


@pytest.mark.parametrize(
    ("operation", "out", "back"),
    [("all_reduce", 9 / 8, 9 / 8), ("all_gather", 1 / 8, 1), ("reduce_scatter", 1, 1 / 8)],
)
def test_nvls_bytes(operation, out, back):
    expected = {(gpu, 8): out for gpu in range(8)} | {(8, gpu): back for gpu in range(8)}
    assert pairs(make(operation, "nvls", "dgx-h100", range(8))) == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ["hierarchical", "pat"])
def test_other_all_gathers_send_as_much_as_a_ring(algorithm):
    made = make("all_gather", algorithm, "dgx-h100", range(24), stepwise=True)
    assert sent(made) == pytest.approx(np.full(24, 23 / 24))


def test_a_chain_starts_or_ends_at_its_root():
    chain = {(2, 3): 1, (3, 0): 1, (0, 1): 1}
    assert pairs(make("broadcast", "ring", "dgx-h100", range(4), root=2)) == chain
    turned = {pair[::-1]: 1 for pair in chain}
    assert pairs(make("reduce", "ring", "dgx-h100", range(4), root=2)) == turned


def test_only_large_buffers_are_cut_into_chunks():
    def count(size):
        return len(make("broadcast", "ring", "dgx-h100", range(8), True, size_bytes=size).source)

    assert (count(8), count(1 << 24), count(1 << 40)) == (7, 7 * 9, 7 * 64)


def test_pxn_crosses_the_network_on_the_receivers_rail():
    made = make("all_to_all", "pxn", "dgx-h100", range(16), stepwise=True)
    leaves = made.source // 8 != made.destination // 8
    assert (made.source[leaves] % 8 == made.destination[leaves] % 8).all()
    assert sent(made, leaves) == pytest.approx(np.full(16, 8 / 16))
    assert (made.connection[made.child] == Connection.PXN_INIT).sum() == 16 * 7


def test_uneven_splits_follow_the_order_of_the_ranks():
    matrix = np.array([[0, 6, 2], [1, 1, 0], [0, 4, 0]])
    made = make("all_to_all", "direct", "dgx-h100", [5, 1, 3], splits=matrix)
    assert pairs(made) == {(5, 1): 6 / 8, (5, 3): 2 / 8, (1, 5): 1 / 8, (3, 1): 4 / 8}
    made = make("gather", "direct", "dgx-h100", [5, 1, 3], splits=np.array([1, 1, 2]))
    assert pairs(made) == {(1, 5): 1 / 4, (3, 5): 2 / 4}


def test_sends():
    assert pairs(make("send", "direct", "dgx-h100", [9, 2])) == {(9, 2): 1}
    assert pairs(make("send_recv", "direct", "dgx-h100", [0, 1])) == {(0, 1): 1, (1, 0): 1}


def test_one_rank_sends_nothing():
    for operation, algorithm in METHODS:
        assert len(make(operation, algorithm, "dgx-h100", [3], stepwise=True).source) == 0


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (("broadcast", "tree", "dgx-h100"), {}, "it has ring"),
        (("all_reduce", "nvls", "dgx-h100"), {}, "one NVLink domain"),
        (("all_reduce", "nvls_tree", "mi300x"), {}, "needs NVSwitches"),
        (("reduce", "ring", "dgx-h100"), {"root": 4}, "rank 4"),
        (("all_to_all", "pxn", "dgx-h100"), {"splits": np.ones(3)}, "each of the 2 ranks"),
    ],
)
def test_what_cannot_run_is_refused(method, options, message):
    with pytest.raises(InputError, match=message):
        make(*method, [0, 9], **options)


def test_a_wide_domain_stays_linear_when_pipelined_and_is_refused_step_by_step():
    wide = "dgx-h100:gpus_per_domain=8192", range(8192)
    assert len(make("all_reduce", "nvls", *wide).source) == 2 * 8192
    with pytest.raises(InputError, match="dependencies"):
        make("all_reduce", "nvls", *wide, stepwise=True)
    with pytest.raises(InputError, match="flows"):
        make("all_reduce", "hierarchical", *wide)
