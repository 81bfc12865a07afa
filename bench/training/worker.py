"""Trains one job with one engine, in a process of its own."""

import resource
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..support import process, timing
from .jobs import JOBS

# By then, every engine has compiled.
_FIRST_STEPS = 4

Step = Callable[[Tensor, Tensor], Tensor]


def make_step(job: str, engine: str) -> Step:
    torch.manual_seed(0)
    model = JOBS[job].make_model()
    loss_of, optimizer = JOBS[job].loss, torch.optim.AdamW(model.parameters(), fused=True)
    if engine.startswith("kiln"):
        import kiln
    forward = torch.compile(model) if engine == "inductor" else kiln.compile(model) if engine == "kiln_model" else model

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(forward(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return kiln.compile(step) if engine == "kiln_step" else step


class Worker:
    def start(self, job: str, engine: str, threads: int) -> dict[str, float]:
        """The longest of the first steps, and the loss after them."""
        torch.set_num_threads(threads)
        self._step, self._batch = make_step(job, engine), JOBS[job].make_batch()
        seconds = []
        for _ in range(_FIRST_STEPS):
            start = time.perf_counter()
            loss = self._step(*self._batch)
            seconds.append(time.perf_counter() - start)
        return {"first": max(seconds), "loss": loss.item()}

    def peak_megabytes(self) -> float:
        for _ in range(_FIRST_STEPS):
            self._step(*self._batch)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        timing.keep_freed_memory()
        return peak

    def time(self, seconds: float) -> float:
        return statistics.median(timing.time_round(lambda batch: self._step(*batch), self._batch, seconds))


if __name__ == "__main__":
    process.serve(Worker())
