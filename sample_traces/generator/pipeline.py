"""A transformer split into stages that run one forward, then one backward (1F1B)."""

from dataclasses import dataclass
from functools import partial

from .cuda import Thread
from .job import Job
from .nccl import Group, Part
from .training import Step, TrainingJob


@dataclass(frozen=True, kw_only=True)
class PipelineJob(TrainingJob):
    """Each stage has `layers` layers. Consecutive ranks are the `replicas` of one stage."""

    ranks: int = 4
    layers: int = 1
    replicas: int = 1
    microbatches: int = 6
    activation_bytes: int = 20_000_000
    gradient_bytes: int = 100_000_000  # all-reduced among replicas after the last backward
    batched: bool = False  # a send and a receive share a kernel, as with `batch_isend_irecv`

    def _set_up(self, job: Job) -> Step:
        stages = self.ranks // self.replicas
        pipelines = job.mesh("PIPELINE_MODEL_PARALLEL_GROUP", stages, stride=self.replicas)
        data = job.mesh("DATA_PARALLEL_GROUP", self.replicas) if self.replicas > 1 else {}
        return partial(self._train, pipelines, data)

    def _train(
        self, pipelines: dict[int, Group], data: dict[int, Group], main: Thread, step: int
    ) -> None:
        line = pipelines[main.rank]
        below, above = main.rank - self.replicas, main.rank + self.replicas
        ahead = min(len(line.ranks) - 1 - line.ranks.index(main.rank), self.microbatches)
        for batch in range(ahead):
            self._exchange(main, line, below, "recv")
            self._forward(main, (step, batch))
            self._exchange(main, line, above, "send")
        for batch in range(ahead, self.microbatches):
            # Both ends of a pair must name the activation first, or they wait for each other.
            self._exchange(main, line, below, *["recv", "send"][: 1 + (batch > ahead)])
            self._forward(main, (step, batch))
            self._exchange(main, line, above, "send", "recv")
            self._backward(main, (step, batch - ahead))
        if ahead < self.microbatches:
            self._exchange(main, line, below, "send")
        for batch in range(self.microbatches - ahead, self.microbatches):
            self._exchange(main, line, above, "recv")
            self._backward(main, (step, batch))
            self._exchange(main, line, below, "send")
        if data:
            data[main.rank].call(main, "all_reduce", self.gradient_bytes).wait(main)
        self._optimize(main, step)

    def _exchange(self, thread: Thread, line: Group, peer: int, *operations: str) -> None:
        if peer not in line.ranks:
            return
        parts = [Part(operation, self.activation_bytes, peer) for operation in operations]
        if self.batched:
            works = [line.coalesce(thread, parts)]
        else:
            works = [line.call(thread, *part) for part in parts]
        for work in works:
            work.wait(thread)

    def _forward(self, thread: Thread, position: tuple[int, int]) -> None:
        for layer in range(self.layers):
            self._forward_layer(thread, (*position, layer))

    def _backward(self, main: Thread, position: tuple[int, int]) -> None:
        with main.hand_over("autograd") as autograd:
            for layer in reversed(range(self.layers)):
                self._backward_layer(autograd, (*position, layer))
