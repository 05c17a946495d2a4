"""A transformer trained with DistributedDataParallel."""

from dataclasses import dataclass
from functools import partial

from .cuda import Thread
from .job import Job
from .nccl import Group
from .training import EVALUATE, Step, TrainingJob

_COPY_BUCKET = "torch.distributed.ddp.reducer::copy_bucket_to_grad"


@dataclass(frozen=True, kw_only=True)
class DdpJob(TrainingJob):
    layers_per_bucket: int = 2
    bucket_bytes: int = 200_000_000
    bucket_copy_us: float = 0  # back into the gradients; 0 is `gradient_as_bucket_view`
    overlap: bool = True  # if not, the all-reduces start when backward is over
    wait_records: bool = False  # DDP waits through futures, which leave no `wait` record

    def _set_up(self, job: Job) -> Step:
        return partial(self._train, job.world)

    def _train(self, world: Group, main: Thread, step: int) -> None:
        with main.annotation("DistributedDataParallel.forward"):
            for layer in range(self.layers):
                self._forward_layer(main, (step, layer))
        with main.hand_over("autograd") as autograd:
            self._backward(autograd, world, step)
        self._optimize(main, step)

    def _backward(self, thread: Thread, world: Group, step: int) -> None:
        works, held_back = [], 0
        for layer in reversed(range(self.layers)):
            self._backward_layer(thread, (step, layer))
            with thread.operator(EVALUATE + "torch::autograd::AccumulateGrad"):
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
