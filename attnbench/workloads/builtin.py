"""The four built-in models as workloads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from attnbench.attention.backend import Backend, Plan, Planner
from attnbench.attention.layout.order import upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call, Problem
from attnbench.data.batch import Batch, Batches, Split
from attnbench.data.sources import reference_batches
from attnbench.loop.feed import Served
from attnbench.models.fast.loss import has_kernel
from attnbench.models.layers import Model
from attnbench.models.settings import LanguageSettings
from attnbench.workloads.model import ModelWorkload, pieces_by_labels


class _ReachedError(Exception):
    """Ends a forward pass at its first attention call, with the strides of q, k and v and whether they are packed."""


class _Tripwire(Backend):
    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        return plan

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        raise _ReachedError((q.stride(), k.stride(), v.stride()), False)

    def call_packed(self, qkv: Tensor, kv_heads: int, plan: Plan) -> Tensor:
        raise _ReachedError((qkv.stride(),) * 3, True)


class BuiltInWorkload(ModelWorkload):
    """A model of models/: it states its one problem, and takes its plan as an argument."""

    def _construct(self, device: torch.device) -> Model:
        assert self.config.model
        with device:
            build = import_module(f"attnbench.models.{self.config.model.name}").build
            model: Model = build(self.config.model, self.config.data.seq_len)
        return model

    @property
    def _model(self) -> Model:
        assert isinstance(self.module, Model)
        return self.module

    def build(self) -> nn.Module:
        model = self._construct(self.device)
        model.blocks.checkpointing = self.config.train.checkpointing
        return model

    def blocks(self) -> Sequence[nn.Module]:
        return list(self._model.blocks)

    def batches(self, seed: int, split: Split | None = None) -> Batches:
        return reference_batches(self.config, seed, self.data_cache, self.device, split)

    @cached_property
    def _problem(self) -> Problem:
        problem = self._construct(torch.device("meta")).problem  # so that a refusal needs no memory
        if not self.backward:
            problem = replace(problem, pattern=replace(problem.pattern, dropout=0.0), backward=False)
        return replace(
            problem, device=self.device, batching=self.config.data.batching, compiled=self.config.compile.enabled
        )

    def problems(self) -> list[Problem]:
        return [replace(self._problem, dtype=self.precision.compute)]

    def use(self, backend: Backend) -> None:
        self._planner = Planner(backend)

    def calls_just_served(self) -> dict[Served, list[Call]]:
        # Without running the model again, which FSDP's ranks could only do together.
        return {why: [replace(self._call, lengths=batch.lengths)] for why, batch in self.feed.notable().items()}

    def calls(self, batch: Batch) -> list[Call]:
        arguments = self.arguments(batch)
        arguments["plan"] = replace(arguments["plan"], backend=_Tripwire())
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), self.precision.autocast(self.device):
                self.module(**arguments)
        except _ReachedError as reached:
            strides, packed = reached.args
            self._call = Call(self.problems()[0], batch.lengths, strides, len(self.blocks()), packed=packed)
            return [self._call]
        raise RuntimeError("the model never calls attention")

    def arguments(self, batch: Batch) -> dict[str, Any]:
        (problem,) = self.problems()
        if not self.module.training:
            problem = replace(problem, pattern=replace(problem.pattern, dropout=0.0))
        tensors = {name: upload(tensor, self.device) for name, tensor in batch.tensors.items()}
        return tensors | {"plan": self._planner(problem, batch.lengths)}

    def pieces(self, batch: Batch) -> list[tuple[Batch, float]] | None:
        pattern = self._problem.pattern
        return None if pattern.mask_mod or pattern.score_mod else pieces_by_labels(batch)  # a mod may read the row

    def before_step(self, step: int) -> None:
        self._model.before_step(step)

    def notes(self) -> list[str]:
        notes = self._model.notes()
        predicts_tokens = isinstance(self.config.model, LanguageSettings)
        half_on_gpu = self.device.type == "cuda" and self.precision.compute != torch.float32
        if half_on_gpu and predicts_tokens and not has_kernel(self.device):
            notes.append(
                "The loss holds all logits, which costs every row time and memory. "
                "Its kernel needs Triton, a C compiler and a card of compute capability 8.0 or newer."
            )
        return notes

    def flops(self, lengths: Lengths) -> float:
        return float(self._model.flops(lengths))
