"""The attention operator alone, as a workload."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, attend
from attnbench.attention.check.case import Case, differentiate, step_arguments
from attnbench.attention.flops import forward_flops
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call, Problem
from attnbench.config.workloads import OpSettings
from attnbench.data.batch import Batch, Batches, Rotation, Split
from attnbench.data.sources import token_batches
from attnbench.loop import phases
from attnbench.loop.compile import compiled
from attnbench.user_code import mod_named
from attnbench.workloads.steppable import SteppableWorkload

_CPU_CACHE = 32 << 20
_MAX_SETS = 16
_SETS_OF_CHANGING_LENGTHS = 4
_ANY_VOCAB = 1 << 31


class OperatorWorkload(SteppableWorkload):
    """Its inputs and plans are made beforehand: a model would share a plan, and its order, among all layers."""

    is_attention_alone = True

    @property
    def _settings(self) -> OpSettings:
        assert self.config.op
        return self.config.op

    @cached_property
    def forward(self) -> Callable[..., Any]:
        if self.config.pass_ == "backward":
            torch._functorch.config.donated_buffer = False  # one forward pass serves many backward passes
        return compiled(attend, self.config.compile)

    @cached_property
    def _outputs(self) -> dict[Batch, Tensor]:
        return {}

    def step(self, batch: Batch) -> None:
        arguments, backward_only = self.arguments(batch), self.config.pass_ == "backward"
        if backward_only:
            if batch not in self._outputs:
                self._outputs[batch] = self.forward_pass(arguments)
            output = self._outputs[batch]
        else:
            phases.begin("forward")
            output = self.forward_pass(arguments)
        if self.backward:
            phases.begin("backward")
            differentiate(output, arguments, batch.tensors["gradient"], again=backward_only)

    def problems(self) -> list[Problem]:
        op, data = self._settings, self.config.data
        sizes = (op.heads, op.kv_heads or op.heads, op.head_dim, op.v_head_dim or op.head_dim)
        problem = Problem(
            op.pattern(partial(mod_named, section="op")), *sizes, self.precision.compute, self.device, data.batching
        )
        if op.q_len:
            padded = data.batching == "padded"
            problem = replace(problem, batching="fixed", cross=op.q_len != data.seq_len, padded_keys=padded)
        return [replace(problem, backward=self.backward, compiled=self.config.compile.enabled)]

    def use(self, backend: Backend) -> None:
        backend.load()  # a trial's process has not asked it for anything yet
        self._backend = backend

    @cached_property
    def _lengths(self) -> list[Lengths]:
        """Enough sets that a step never finds its inputs in the cache."""
        op, data, (problem,) = self._settings, self.config.data, self.problems()
        keys = math.prod(op.grid) if op.grid else data.seq_len
        assert keys
        on_gpu = self.device.type == "cuda"
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size if on_gpu else _CPU_CACHE
        size = data.rows * keys * problem.kv_heads * (problem.qk_dim + problem.v_dim) * problem.dtype.itemsize
        count = min(_MAX_SETS, max(2, math.ceil(2 * cache / size)))
        whole = Lengths.fixed(data.rows, op.q_len or keys, keys)
        if data.batching == "fixed":
            return [whole] * count
        source = token_batches(data, _ANY_VOCAB, "next", self.config.train.seed, self.data_cache)
        sets = [source[index].lengths for index in range(max(count, _SETS_OF_CHANGING_LENGTHS))]
        return [replace(whole, key_lengths=tuple(map(sum, x.rows))) for x in sets] if op.q_len else sets

    @cached_property
    def sets(self) -> list[Batch]:
        generator, (problem,) = torch.Generator(self.device).manual_seed(self.config.train.seed), self.problems()
        cases = {x: Case(self._backend, problem, x, generator=generator) for x in set(self._lengths)}
        sets = []
        for lengths in self._lengths:
            arguments, gradient = step_arguments(cases[lengths])
            sets.append(Batch(arguments | {"gradient": gradient if self.backward else None}, lengths))
        return sets

    def batches(self, seed: int, split: Split | None = None) -> Batches:
        """The same for every seed, so that nothing is made inside the window."""
        return Rotation(self.sets)

    @property
    def starting_steps(self) -> int:
        return len(self.sets)

    def held_bytes(self) -> tuple[int, int]:
        sizes = [sum(x.nbytes for x in batch.tensors.values() if isinstance(x, Tensor)) for batch in self.sets]
        return max(sizes), sum(sizes) - max(sizes)

    def calls(self, batch: Batch) -> list[Call]:
        return [Call(self.problems()[0], batch.lengths)]

    def arguments(self, batch: Batch) -> dict[str, Any]:
        return {name: value for name, value in batch.tensors.items() if name != "gradient"}

    def flops(self, lengths: Lengths) -> float | None:
        (problem,) = self.problems()
        return None if problem.pattern.masked else float(forward_flops(problem, lengths))
