"""A transformer trained with DistributedDataParallel."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from .cuda import Costs, Thread
from .job import Job
from .kineto import Recording
from .nccl import Group
from .truth import Truth

# Operator, kernel, and its share of the layer's time.
_FORWARD = (
    ("aten::native_layer_norm", "void at::native::vectorized_layer_norm_kernel<float, float>", 0.1),
    ("aten::_flash_attention_forward", "void pytorch_flash::flash_fwd_kernel<128, 64, 4>", 0.3),
    ("aten::addmm", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 0.6),
)
# The same, after the autograd node that calls the operator.
_BACKWARD = (
    ("AddmmBackward0", "aten::mm", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_NNT", 0.55),
    (
        "ScaledDotProductFlashAttentionBackward0",
        "aten::_flash_attention_backward",
        "void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<64, 128, 8>",
        0.35,
    ),
    (
        "NativeLayerNormBackward0",
        "aten::native_layer_norm_backward",
        "void at::native::layer_norm_grad_input_kernel_vectorized<float, float>",
        0.1,
    ),
)
_ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float, 4>>"
_COPY_BUCKET = "torch.distributed.ddp.reducer::copy_bucket_to_grad"
_EVALUATE = "autograd::engine::evaluate_function: "


@dataclass(frozen=True)
class DdpJob:
    """GPU-bound as it stands. Ask a what-if with `dataclasses.replace`."""

    ranks: int = 2
    gpus_per_host: int = 8
    steps: int = 3
    layers: int = 4
    forward_us: float = 1000  # a layer's three kernels together
    backward_us: float = 2000  # likewise
    optimizer_us: float = 1500  # one kernel a step
    host_us: float = 20  # before each compute kernel's launch; 2000 makes the job launch-bound
    layers_per_bucket: int = 2
    bucket_bytes: int = 200_000_000
    bucket_copy_us: float = 0  # back into the gradients; 0 is `gradient_as_bucket_view`
    bus_gb_per_s: float = 100
    latency_us: float = 0
    compute_scale: float = 1
    kernel_scale: Mapping[str, float] = field(default_factory=dict)  # by pattern in the name
    slowdown: Mapping[int, float] = field(default_factory=dict)  # of compute kernels, by rank
    overlap: bool = True  # if not, the all-reduces start when backward is over
    loss_sync: bool = True  # without `loss.item()` the host runs ahead, and its steps are short
    wait_records: bool = False  # DDP waits through futures, which leave no `wait` record
    jitter: float = 0  # the most by which a kernel or its host time strays, as a fraction
    seed: int = 0
    mid_run: bool = False  # profilers start, rank after rank, while the GPUs run an earlier step
    recording: Recording = field(default_factory=Recording)
    costs: Costs = field(default_factory=Costs)

    def simulate(self) -> Truth:
        return self._script().simulate()

    def write(self, folder: Path) -> Truth:
        return self._script().write(folder, self.recording)

    def _script(self) -> Job:
        job = Job(self.ranks, self.gpus_per_host, self.bus_gb_per_s, self.latency_us, self.costs)
        for main in job.threads:
            if self.mid_run:
                self._train(main, job.world, step=0)
                # Even the last profiler starts before the step's kernels have all run.
                step_us = self.layers * (self.forward_us + self.backward_us)
                main.pause(step_us * main.rank / max(1, self.ranks - 1) * 0.8)
                main.start_profiler()
            for step in range(1, self.steps + 1):
                with main.step(step):
                    self._train(main, job.world, step)
                    if self.loss_sync:
                        main.item()
            main.sync_device()  # the profiler's own, as it stops
        return job

    def _train(self, main: Thread, world: Group, step: int) -> None:
        with main.annotation("DistributedDataParallel.forward"):
            for layer in range(self.layers):
                for operator, kernel, share in _FORWARD:
                    self._run(main, operator, kernel, share * self.forward_us, (step, layer))
        with main.hand_over("autograd") as autograd:
            self._backward(autograd, world, step)
        with main.annotation("Optimizer.step#AdamW.step"):
            self._run(main, "aten::_fused_adamw_", _ADAM, self.optimizer_us, (step, 0))

    def _backward(self, thread: Thread, world: Group, step: int) -> None:
        works, held_back = [], 0
        for layer in reversed(range(self.layers)):
            for node, operator, kernel, share in _BACKWARD:
                with thread.operator(_EVALUATE + node), thread.operator(node):
                    self._run(thread, operator, kernel, share * self.backward_us, (step, layer))
            with thread.operator(_EVALUATE + "torch::autograd::AccumulateGrad"):
                if layer % self.layers_per_bucket or self.ranks == 1:
                    continue
                if self.overlap:
                    works.append(world.call(thread, "all_reduce", self.bucket_bytes))
                else:
                    held_back += 1
        works += [world.call(thread, "all_reduce", self.bucket_bytes) for _ in range(held_back)]
        for work in works:
            work.wait(thread, recorded=self.wait_records)
            if self.bucket_copy_us:
                with thread.operator(_COPY_BUCKET), thread.operator("aten::copy_"):
                    thread.copy("DtoD", self.bucket_bytes, self.bucket_copy_us)

    def _run(
        self, thread: Thread, operator: str, kernel: str, us: float, position: tuple[int, int]
    ) -> None:
        # Seeded by the kernel's place in the model, so that a what-if draws the same numbers.
        random = Random(f"{self.seed} {thread.rank} {position} {operator}")
        kernel_noise, host_noise = (1 + self.jitter * (2 * random.random() - 1) for _ in range(2))
        us *= kernel_noise * self.compute_scale * self.slowdown.get(thread.rank, 1)
        for pattern, factor in self.kernel_scale.items():
            us *= factor if re.search(pattern, kernel) else 1
        thread.run(operator, kernel, us, host_us=self.host_us * host_noise)
