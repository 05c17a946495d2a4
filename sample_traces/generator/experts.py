"""A mixture of experts: each layer sends its tokens to their experts and back, unevenly."""

from dataclasses import dataclass
from functools import partial
from random import Random

from .cuda import Thread
from .job import Job
from .nccl import Group
from .training import EVALUATE, Step, TrainingJob

_EXPERTS = "aten::_grouped_mm", "cutlass_grouped_gemm_kernel"
_TOKEN_BYTES = 16_384


@dataclass(frozen=True, kw_only=True)
class ExpertJob(TrainingJob):
    ranks: int = 4
    layers: int = 2
    expert_parallel: int = 4
    tokens: int = 4096  # that a rank sends out, about
    imbalance: float = 0.5  # the most by which an expert's share strays, as a fraction
    expert_us: float = 800  # for `tokens` tokens
    gradient_bytes: int = 50_000_000  # a layer's dense part, all-reduced beside backward

    def sent_bytes(self, step: int, layer: int) -> list[list[int]]:
        """By sender and receiver, within each group."""
        random, size = Random(f"{self.seed} {step} {layer}"), self.expert_parallel
        popular = [1 + self.imbalance * random.uniform(-1, 1) for _ in range(size)]
        return [
            [int(self.tokens / size * p * random.uniform(0.8, 1.2)) * _TOKEN_BYTES for p in popular]
            for _ in range(size)
        ]

    def _set_up(self, job: Job) -> Step:
        groups = job.mesh("EXPERT_MODEL_PARALLEL_GROUP", self.expert_parallel)
        return partial(self._train, job.world, groups)

    def _train(self, world: Group, groups: dict[int, Group], main: Thread, step: int) -> None:
        for layer in range(self.layers):
            self._forward_layer(main, (step, layer))
            self._experts(main, groups[main.rank], step, layer)
        with main.hand_over("autograd") as autograd:
            works = []
            for layer in reversed(range(self.layers)):
                with autograd.operator(EVALUATE + "_AllToAllBackward"):
                    self._experts(autograd, groups[main.rank], step, layer)
                self._backward_layer(autograd, (step, layer))
                works.append(world.call(autograd, "all_reduce", self.gradient_bytes))
            for work in works:
                work.wait(autograd, recorded=False)
        self._optimize(main, step)

    def _experts(self, thread: Thread, group: Group, step: int, layer: int) -> None:
        sent = self.sent_bytes(step, layer)
        returned = list(zip(*sent, strict=True))
        load = sum(returned[group.ranks.index(thread.rank)]) / _TOKEN_BYTES / self.tokens
        group.exchange(thread, sent).wait(thread)
        self._run(thread, *_EXPERTS, self.expert_us * load, (step, layer))
        group.exchange(thread, returned).wait(thread)
