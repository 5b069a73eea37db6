"""Steps without an optimizer, and so without Lightning: forward passes, and the operator alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attnbench.data.batch import Batch
from attnbench.training import phases
from attnbench.training.loop import Feed, Loop, TrainingLoop
from attnbench.training.operator import differentiate
from attnbench.training.subject import Subject


class PlainLoop(Loop):
    def __init__(self, subject: Subject, feed: Feed) -> None:
        super().__init__(subject, feed)
        self._outputs: dict[Batch, Tensor] = {}
        if subject.config.pass_ == "backward":
            torch._functorch.config.donated_buffer = False  # one forward pass serves many backward passes

    def run(self, steps: Iterator[None]) -> None:
        batches = iter(self.feed)
        for _ in steps:
            self.step(next(batches))

    def step(self, batch: Batch) -> None:
        subject = self.subject
        arguments = subject.arguments(batch)
        if subject.config.pass_ == "backward":
            if batch not in self._outputs:
                self._outputs[batch] = self._forward(arguments)
            output = self._outputs[batch]
        else:
            phases.begin("forward")
            output = self._forward(arguments)
        if subject.config.op is None:
            self.last_loss = output
        elif subject.backward:
            phases.begin("backward")
            differentiate(output, arguments, batch.tensors["gradient"], again=subject.config.pass_ == "backward")

    def _forward(self, arguments: dict[str, Any]) -> Tensor:
        subject = self.subject
        with torch.set_grad_enabled(subject.backward), subject.precision.autocast(subject.device):
            return subject.loss(arguments)


def loop_for(subject: Subject, feed: Feed) -> Loop:
    return TrainingLoop(subject, feed) if subject.config.trains else PlainLoop(subject, feed)
