from hta_replay.analysis.kernels import kernel_totals
from tests.builders import kernel, load_ranks, memcpy, operator


def test_device_work_is_summed_by_name_over_ranks(tmp_path):
    first = [kernel("gemm", 1, 10), kernel("nccl", 1, 60, stream=20), operator("gemm", 1, 500)]
    second = [kernel("gemm", 1, 20), memcpy(30, 10), kernel("a", 1, 99, cat="gpu_user_annotation")]
    assert kernel_totals(load_ranks(tmp_path, first, second)).to_dict("list") == {
        "name": ["nccl", "gemm", "Memcpy HtoD (Pinned -> Device)"],
        "kind": ["communication", "compute", "memory"],
        "count": [1, 2, 1],
        "total_us": [60, 30, 10],
        "mean_us": [60, 15, 10],
        "share_pct": [60, 30, 10],
    }


def test_a_trace_without_device_work_gives_an_empty_table(tmp_path):
    totals = kernel_totals(load_ranks(tmp_path, [operator("aten::mm", 1, 5)]))
    assert (len(totals), "share_pct" in totals) == (0, True)


def test_kernels_that_take_no_time_have_no_share(tmp_path):
    assert kernel_totals(load_ranks(tmp_path, [kernel("k", 1, 0)]))["share_pct"].tolist() == [0]
