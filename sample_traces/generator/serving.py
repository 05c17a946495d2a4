"""One worker of a vLLM server: data-parallel attention, and experts spread over all its ranks."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Literal

from .cuda import Thread
from .job import Job
from .kineto import Recording
from .timeline import Moment

_ATTENTION = "void flash::flash_fwd_mla_kernel<576, 64>"
_EXPERTS = "void deep_gemm::fp8_gemm_kernel<4096u, 7168u, (deep_gemm::GemmType)2>"
_KERNELS = {
    "low_latency": (
        "void deep_ep::internode_ll::dispatch<true, false, {hidden}>(void*, void*, int*)",
        "void deep_ep::internode_ll::combine<false, {hidden}, 11, 4>(void*, void*, int*)",
    ),
    "allgather_reducescatter": (
        "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    ),
}
_SEND_US, _RECEIVE_US, _AGREE_US = 10, 5, 80


@dataclass(frozen=True, kw_only=True)
class ServingJob:
    """Decode passes are CUDA graphs. Ask a what-if with `dataclasses.replace`."""

    ranks: int = 4
    gpus_per_host: int = 8  # which are also an NVLink domain
    passes: str = "ddpddd"  # d for decode, p for prefill
    idle: frozenset[tuple[int, int]] = frozenset()  # rank and pass: a dummy, without annotation
    layers: int = 3
    tokens: int = 128  # of a rank in decode
    prompt_tokens: int = 512
    hidden: int = 7168
    top_k: int = 8
    backend: Literal["low_latency", "allgather_reducescatter"] = "low_latency"
    hook_us: float | None = None  # with a receive hook: the work between the two halves
    attention_us: float = 200  # a layer, in decode; prefill takes longer by its tokens
    expert_us: float = 400
    attention_load: Mapping[int, float] = field(default_factory=dict)  # factors, by rank
    expert_load: Mapping[int, float] = field(default_factory=dict)
    late_us: Mapping[int, float] = field(default_factory=dict)  # on the host, before each pass
    jitter_us: float = 0  # the most that is added to a layer, on all ranks alike
    seed: int = 0
    nvlink_gb_per_s: float = 300
    network_gb_per_s: float = 45
    latency_us: float = 25
    uses_nvlink: bool = True

    def message_bytes(self, combine: bool) -> float:
        fp8 = self.backend == "low_latency" and not combine
        return self.hidden * 33 / 32 + 16 if fp8 else 2 * self.hidden

    def transfer_us(self, tokens: int, combine: bool) -> float:
        copies = self.top_k / self.ranks if self.backend == "low_latency" else 1
        to_a_peer = tokens * copies * self.message_bytes(combine)
        near = min(self.ranks, self.gpus_per_host) - 1 if self.uses_nvlink else 0
        far = self.ranks - 1 - near
        slower = max(near / self.nvlink_gb_per_s, far / self.network_gb_per_s)
        return self.latency_us + to_a_peer * slower / 1000

    def write(self, folder: Path, recording: Recording | None = None) -> list[Path]:
        """Under vLLM's file names, in all of which `rank` is 0."""
        job = Job(self.ranks, self.gpus_per_host)
        meetings: dict[Hashable, Moment] = defaultdict(Moment)
        for main in job.threads:
            for number in range(len(self.passes)):
                self._pass(main, number, meetings)
        job.write(folder, recording)
        stamp = 1_759_900_074_000_000_000 + self.seed
        return [
            (folder / f"rank{r}.json.gz").rename(
                folder / f"dp{r}_pp0_tp0_pcp0_dcp0_ep{r}_rank0.{stamp}.pt.trace.json.gz"
            )
            for r in range(self.ranks)
        ]

    def _pass(self, main: Thread, number: int, meetings: dict[Hashable, Moment]) -> None:
        decodes = self.passes[number] == "d"
        tokens = self.tokens if decodes else self.prompt_tokens
        counts = ("0(0)", f"{tokens}({tokens})") if decodes else (f"1({tokens})", "0(0)")
        name = "execute_context_{}_generation_{}".format(*counts)
        main.pause(100 + self.late_us.get(main.rank, 0))
        with nullcontext() if (main.rank, number) in self.idle else main.annotation(name):
            self._agree(main, meetings[number])
            with main.graph() if decodes else nullcontext():
                for layer in range(self.layers):
                    self._layer(main, tokens, (number, layer), meetings)
        main.item()

    def _agree(self, main: Thread, all_there: Moment) -> None:
        """The ranks settle their batch sizes over Gloo."""
        with main.operator("c10d::allreduce_"):
            main.pause(5)
        with main.hand_over("gloo") as worker, worker.annotation("gloo:all_reduce"):
            all_there.causes.append(worker.now)
            worker.now = all_there + _AGREE_US

    def _layer(
        self, main: Thread, tokens: int, key: Hashable, meetings: dict[Hashable, Moment]
    ) -> None:
        size = tokens / self.tokens
        jitter = Random(f"{self.seed} {key}").uniform(0, self.jitter_us)
        attention_us = self.attention_us * size * self.attention_load.get(main.rank, 1)
        main.launch(_ATTENTION, attention_us + jitter)
        self._exchange(main, tokens, False, meetings[key, "dispatch"])
        main.launch(_EXPERTS, self.expert_us * size * self.expert_load.get(main.rank, 1))
        self._exchange(main, tokens, True, meetings[key, "combine"])

    def _exchange(self, main: Thread, tokens: int, combine: bool, all_there: Moment) -> None:
        name = _KERNELS[self.backend][combine].format(hidden=self.hidden)
        sending = receiving = main.launch(name, 0 if self.hook_us is None else _SEND_US)
        if self.hook_us is not None:
            main.launch("shared_expert_gemm", self.hook_us)
            receiving = main.launch(name, _RECEIVE_US)
        all_there.causes.append(sending.start)
        receiving.end.causes.append(all_there + self.transfer_us(tokens, combine))
