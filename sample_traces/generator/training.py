"""What all training jobs share: a transformer's kernels, the cluster, and the loop of steps."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from .cuda import COMPUTE_STREAM, Costs, Thread
from .job import Job
from .kineto import Recording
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
EVALUATE = "autograd::engine::evaluate_function: "

Step = Callable[[Thread, int], None]  # scripts one rank's step of this number


@dataclass(frozen=True, kw_only=True)
class TrainingJob(ABC):
    """GPU-bound as it stands. Ask a what-if with `dataclasses.replace`."""

    ranks: int = 2
    gpus_per_host: int = 8
    steps: int = 3
    layers: int = 4
    forward_us: float = 1000  # a layer's three kernels together
    backward_us: float = 2000  # likewise
    optimizer_us: float = 1500  # one kernel a step
    host_us: float = 20  # before each compute kernel's launch; 2000 makes the job launch-bound
    bus_gb_per_s: float = 100
    latency_us: float = 0
    compute_scale: float = 1
    kernel_scale: Mapping[str, float] = field(default_factory=dict)  # by pattern in the name
    slowdown: Mapping[int, float] = field(default_factory=dict)  # of compute kernels, by rank
    loss_sync: bool = True  # without `loss.item()` the host runs ahead, and its steps are short
    jitter: float = 0  # the most by which a kernel or its host time strays, as a fraction
    seed: int = 0
    mid_run: bool = False  # profilers start, rank after rank, while the GPUs run an earlier step
    recording: Recording = field(default_factory=Recording)
    costs: Costs = field(default_factory=Costs)

    def simulate(self) -> Truth:
        return self._script().simulate()

    def write(self, folder: Path) -> Truth:
        return self._script().write(folder, self.recording)

    @abstractmethod
    def _set_up(self, job: Job) -> Step:
        """Makes the process groups."""

    def _script(self) -> Job:
        job = Job(self.ranks, self.gpus_per_host, self.bus_gb_per_s, self.latency_us, self.costs)
        train = self._set_up(job)
        for main in job.threads:
            if self.mid_run:
                train(main, 0)
                # Even the last profiler starts before the step's kernels have all run.
                step_us = self.layers * (self.forward_us + self.backward_us)
                main.pause(step_us * main.rank / max(1, self.ranks - 1) * 0.8)
                main.start_profiler()
            for step in range(1, self.steps + 1):
                with main.step(step):
                    train(main, step)
                    if self.loss_sync:
                        main.item()
            main.sync_device()  # the profiler's own, as it stops
        return job

    def _forward_layer(self, thread: Thread, position: Hashable) -> None:
        for operator, kernel, share in _FORWARD:
            self._run(thread, operator, kernel, share * self.forward_us, position)

    def _backward_layer(self, thread: Thread, position: Hashable) -> None:
        for node, operator, kernel, share in _BACKWARD:
            with thread.operator(EVALUATE + node), thread.operator(node):
                self._run(thread, operator, kernel, share * self.backward_us, position)

    def _optimize(self, thread: Thread, step: int) -> None:
        with thread.annotation("Optimizer.step#AdamW.step"):
            self._run(thread, "aten::_fused_adamw_", _ADAM, self.optimizer_us, (step, 0))

    def _run(
        self,
        thread: Thread,
        operator: str,
        kernel: str,
        us: float,
        position: Hashable,
        stream: int = COMPUTE_STREAM,
    ) -> None:
        # Seeded by the kernel's place in the model, so that a what-if draws the same numbers.
        random = Random(f"{self.seed} {thread.rank} {position} {operator}")
        kernel_noise, host_noise = (1 + self.jitter * (2 * random.random() - 1) for _ in range(2))
        us *= kernel_noise * self.compute_scale * self.slowdown.get(thread.rank, 1)
        for pattern, factor in self.kernel_scale.items():
            us *= factor if re.search(pattern, kernel) else 1
        thread.run(operator, kernel, us, stream, host_us=self.host_us * host_noise)
