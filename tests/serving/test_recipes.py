import re

import pytest
import yaml

from hta_replay.errors import InputError
from hta_replay.report.placement import summarize
from hta_replay.serving.recipe import open_placement, read_recipe


def dep(size, **more):
    return {"data-parallel-size": size, "enable-expert-parallel": True, **more}


def recipe(size=4, decoders=1, gpu="gb200", decode=None, backend=None, **resources):
    """One prefill worker and some decode workers, each of `size` GPUs on nodes of four."""
    nodes = -(-size // 4)
    counts = {"prefill_nodes": nodes, "decode_nodes": nodes * decoders, "gpu_type": gpu}
    counts |= {"prefill_workers": 1, "decode_workers": decoders}
    counts |= {"gpus_per_prefill": size, "gpus_per_decode": size}
    config = {"prefill": dep(size), "decode": decode or dep(size)}
    return {
        "resources": counts | resources,
        "backend": {"type": "vllm", "vllm_config": config, **(backend or {})},
    }


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "recipe.yaml"
        text = content if isinstance(content, str) else yaml.safe_dump(content)
        path.write_text(text, encoding="utf-8", newline="")
        return str(path)

    return save


@pytest.fixture
def described(saved):
    return lambda content, variant="": summarize(read_recipe(saved(content) + variant))


def column(summary, *keys):
    return [tuple(process[key] for key in keys) for process in summary["processes"]]


def flag(process, name):
    return process["flags"][process["flags"].index(name) + 1]


@pytest.mark.parametrize("gpu", ["gb200", "GB300"])
def test_1p1d_dep4_collapses_to_internal_balancing(described, gpu):
    summary = described(recipe(gpu=gpu))
    assert column(summary, "role", "node", "ranks", "lb_mode", "kv_events_ports") == [
        ("prefill", 0, [0, 1, 2, 3], "internal", [5200, 5201, 5202, 5203]),
        ("decode", 1, [0, 1, 2, 3], "internal", [5204, 5205, 5206, 5207]),
    ]
    assert summary["problems"] == summary["warnings"] == []


@pytest.mark.parametrize("gpu", ["gb200", "gb300"])
def test_1p10d_dep16_is_hybrid_and_one_worker_lies_across_racks(described, gpu):
    summary = described(recipe(16, 10, gpu))
    processes = summary["processes"]
    assert column(summary, "node", "lb_mode") == [(node, "hybrid") for node in range(44)]
    assert [flag(each, "--data-parallel-start-rank") for each in processes] == [
        *("0", "4", "8", "12") * 11
    ]
    assert {flag(each, "--data-parallel-address") for each in processes[4:8]} == {"node4"}
    assert [port for each in processes for port in each["kv_events_ports"]] == [*range(5200, 5376)]
    assert {each["kv_events_endpoint"] for each in processes[4:8]} == {"tcp://*:5216"}
    (problem,) = summary["problems"]  # nodes 16 to 19; the third rack starts with a worker, at 36
    assert problem.startswith("decode worker 3: The expert group of 16 GPUs leaves its NVLink")
    assert "segments of 4 nodes" in problem


def test_a_heterogeneous_job_starts_decode_in_its_own_domain(described):
    assert described(recipe(16, 4))["problems"]
    summary = described(recipe(16, 4, het_jobs=True))
    assert column(summary, "node", "domain") == [(node, node > 3) for node in range(20)]
    assert summary["problems"] == []


def test_only_masks_make_a_launch_per_gpu_overlap(described):
    backend = {"dp_launch_mode": "per_gpu"}
    unmasked = described(recipe(backend=backend))
    assert column(unmasked, "visible_devices", "lb_mode") == [([0, 1, 2, 3], "external")] * 8
    assert flag(unmasked["processes"][2], "--device-ids") == "2"
    assert unmasked["problems"] == []
    masked = described(recipe(backend=backend | {"set_cuda_visible_devices": True}))
    assert column(masked, "visible_devices") == [([device],) for device in range(4)] * 2
    assert "backend.dp_launch_mode: per_node" in masked["problems"][0]


def test_behind_llm_d_each_rank_can_be_a_server(described):
    args = dep(8, data_parallel_external_lb=True)
    content = recipe(8, backend={"vllm_config": {"prefill": args, "decode": args}})
    summary = described(content | {"frontend": {"type": "llm-d"}})
    assert column(summary, "lb_mode") == [("external",)] * 16
    assert summary["problems"] == summary["warnings"] == []


@pytest.mark.parametrize("frontend", ["vllm", "smg"])
def test_plain_vllm_serve_has_one_server_whatever_the_launch_mode(described, frontend):
    content = recipe(8, backend={"dp_launch_mode": "per_gpu"}) | {"frontend": {"type": frontend}}
    summary = described(content)
    assert column(summary, "lb_mode") == [("internal",)] * 4
    assert ["--headless" in each["flags"] for each in summary["processes"]] == [False, True] * 2


SHARING = {"allow_prefill_decode_colocation": True}
ACROSS = SHARING | {"allow_prefill_decode_colocation_across_nodes": True}


@pytest.mark.parametrize(
    "content, places",
    [
        (recipe(2, 2), [(0, [0, 1]), (1, [0, 1]), (1, [2, 3])]),
        (recipe(2, 2, spread_workers=True), [(0, [0, 1]), (1, [0, 1]), (2, [0, 1])]),
        (recipe(2, decode_nodes=0, gpus_per_decode=None), [(0, [0, 1]), (0, [2, 3])]),
        (recipe(2, backend=SHARING), [(0, [0, 1]), (0, [2, 3])]),
        (recipe(2, 2, backend=SHARING), [(0, [0, 1]), (1, [0, 1]), (1, [2, 3])]),
        (recipe(2, 2, backend=ACROSS), [(0, [0, 1]), (0, [2, 3]), (1, [0, 1])]),
    ],
)
def test_small_workers_share_nodes_but_no_ports(described, content, places):
    summary = described(content)
    assert column(summary, "node", "devices") == places
    ports = {(p["node"], flag(p, "--data-parallel-rpc-port")) for p in summary["processes"]}
    assert len(ports) == len(places)
    assert summary["problems"] == []


def test_kv_events_ports_step_over_the_rpc_port(described):
    summary = described(recipe(decode=dep(4, data_parallel_rpc_port=5205)))
    assert summary["processes"][1]["kv_events_ports"] == [5206, 5207, 5208, 5209]


@pytest.mark.parametrize(
    "content, problem",
    [
        (recipe(decode=dep(2)), "is 2 GPUs, but a worker has 4.*resources.gpus_per_decode"),
        (recipe(decode_nodes=0), "need 2 nodes of 4 GPUs, and the recipe has 1"),
        (recipe(decode=dep(4, **{"data-parallel-rank": 0})), "decode.data-parallel-rank gives"),
        (recipe(decode=dep(4, data_parallel_external_lb=True)), "refuses .*external_lb"),
        (
            recipe(8, decode=dep(8, data_parallel_hybrid_lb=True)) | {"frontend": {"type": "vllm"}},
            "refuses .*hybrid_lb on the headless",
        ),
        (
            recipe(8, gpu="b200", decode=dep(8, all2all_backend="flashinfer_nvlink_one_sided")),
            "flashinfer_nvlink_one_sided can't run",
        ),
        (recipe(8, gpu="h100", decode={"tensor-parallel-size": 8}), "tensor-parallel group of 8"),
    ],
)
def test_what_is_wrong_comes_with_a_fix(described, content, problem):
    told = described(content)["problems"][-1]
    assert re.search(problem, told) and " Fix: " in told


def test_pipeline_stages_may_lie_in_other_domains(described):
    content = recipe(decode={"tensor-parallel-size": 4, "pipeline-parallel-size": 2}, gpu="h100")
    content["resources"] |= {"decode_nodes": 2, "gpus_per_decode": 8}
    assert described(content)["problems"] == []


SECOND_LAYOUT = """\
schema: 2
resources: {gpu_type: gb200}
engine: vllm
roles:
  prefill:
    nodes: 1
    workers: 1
    args: &dep
      data_parallel_size: 4
      enable-expert-parallel: yes
  decode:
    nodes: 2
    workers: 2
    args:
      <<: *dep
"""


@pytest.mark.parametrize(
    "text",
    [
        SECOND_LAYOUT,
        "\ufeff" + SECOND_LAYOUT.replace("\n", "\r\n"),
        SECOND_LAYOUT.replace(" ", "\xa0"),
        SECOND_LAYOUT.replace(": 4", ': "4"').replace("vllm", "{type: vLLM}"),
    ],
)
def test_the_second_layout_gives_the_same_launch(described, text):
    assert described(text) == described(recipe(4, 2))


def test_variants_are_merged_as_srt_slurm_merges_them(described):
    sweep = {"resources": {"decode_nodes": [2, 3], "decode_workers": [2, 3], "gpu_type": ["gb300"]}}
    content = {
        "base": recipe(backend={"dp_launch_mode": "per_gpu"}),
        "override_nodes": {"backend": {"dp_launch_mode": None}},
        "zip_override_sweep": sweep,
    }
    assert "FILE:override_nodes" in described(content)["warnings"][0]
    assert described(content, ":base")["warnings"] == []
    assert len(described(content, ":override_nodes")["processes"]) == 2
    assert described(content, ":zip_override_sweep[1]")["gpus"] == 16
    for variant, cause in (":override_x", "Choose from base"), (":zip_override_sweep", r"\[1\]"):
        with pytest.raises(InputError, match=cause):
            described(content, variant)


def test_a_repeated_or_unknown_key_is_pointed_out(described):
    summary = described(SECOND_LAYOUT + "    workers: 1\n    gpus: 4\n  encode: {}\n")
    assert summary["gpus"] == 8
    assert "workers is given again on line 16" in summary["warnings"][0]
    assert "roles.encode is not a known key" in summary["warnings"][1]


@pytest.mark.parametrize(
    "content, cause",
    [
        (recipe(backend={"type": "sglang"}), "backend.type is 'sglang'"),
        ({"resources": {}}, "backend.type is missing"),
        ({"backend": {"type": "vllm"}}, "resources is missing"),
        (SECOND_LAYOUT.replace("vllm", "trtllm"), "engine is 'trtllm'"),
        (recipe(gpus_per_node="four"), "resources.gpus_per_node is 'four'"),
        (recipe(gpus_per_node=0), "resources.gpus_per_node is '0'"),
        (recipe(decode_workers=None), "resources.decode_workers is missing"),
        (
            recipe(decode_workers=None, decode_worker=3),
            "decode_worker is no key. Did you mean decode_workers",
        ),
        (recipe(agg_workers=1), "resources.agg_workers can't stand beside"),
        (recipe(decode_workers=5, gpus_per_decode=None), "decode_workers is '5'.*at most the 4"),
        (recipe(decode=dep([4])), "vllm_config.decode.data-parallel-size is a list"),
        (recipe(decode=dep(4, data_parallel_size=8)), "data_parallel_size disagree"),
        (recipe(backend={"dp_launch_mode": "hybrid"}), "dp_launch_mode is 'hybrid'"),
        (recipe(het_jobs="maybe"), "het_jobs is 'maybe'"),
        (recipe(decode_workers=10**6), "decode_workers is .* to 10,000"),
        (recipe(16, 9000), "HTA_REPLAY_MAX_GPUS"),
        ("- a list", "holds keys and values"),
        ("a:\n\tb: 1", "not tabs"),
        ("a: &a [*a]", "not yet complete"),
    ],
)
def test_a_recipe_that_cannot_be_used_names_its_key(described, content, cause):
    with pytest.raises(InputError, match=f"recipe.yaml: .*{cause}"):
        described(content)


def test_a_replay_takes_one_worker_of_a_recipe(saved):
    path = saved(recipe(4, 3))
    for options, first in ("", 4), (":role=prefill", 0), (":role=decode,worker=2", 12):
        assert open_placement(path + options).on("gb200-nvl72")[1][0] == first
    with pytest.raises(InputError, match="numbered 0 to 2"):
        open_placement(f"{path}:worker=3")


@pytest.mark.parametrize(
    "name, gpus, modes, problems",
    [
        ("*h100-16gpu*", 32, ["hybrid"] * 4, 2),
        ("*3p1d*", 40, ["hybrid"] * 10, 0),
        ("*1p4d*", 40, ["hybrid"] * 2 + ["internal"] * 8, 0),
    ],
)
def test_real_recipes(shared, name, gpus, modes, problems):
    summary = summarize(read_recipe(next((shared / "recipes").glob(name))))
    assert [process["lb_mode"] for process in summary["processes"]] == modes
    assert (summary["gpus"], len(summary["problems"]), summary["warnings"]) == (gpus, problems, [])
