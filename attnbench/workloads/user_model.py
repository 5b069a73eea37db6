"""The user's own model, from FILE.py:FUNCTION."""

import gc
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from attnbench.attention.intercept.absent import provide_for
from attnbench.attention.intercept.dispatch import redirect_to
from attnbench.attention.layout.masks import real_tokens
from attnbench.attention.lengths import Lengths
from attnbench.attention.module import Attention
from attnbench.attention.problem import Problem
from attnbench.config.workloads import OwnSettings
from attnbench.data.batch import Batch, Batches, Converted, Split
from attnbench.data.sources import token_batches
from attnbench.data.tokens import Objective
from attnbench.errors import InputError
from attnbench.loop import hooks
from attnbench.loop.forwarding import BATCH_INDEX, ForwardingLoop, takes_batch_idx
from attnbench.loop.trainer import TrainingLoop
from attnbench.user_code import call_with, function_named
from attnbench.workloads import lightning_module
from attnbench.workloads.hf.batches import for_text
from attnbench.workloads.hf.finding import checkpointing_switch, transformers_models
from attnbench.workloads.intercepted import InterceptedWorkload
from attnbench.workloads.passes import RecordAgainError

_BYTES = 256


class UserModelWorkload(InterceptedWorkload):
    is_users_code = True
    _had_unused_weights: bool | None = None  # in the model that `build_again` has replaced

    def build(self) -> nn.Module:
        settings = self.config.model
        assert isinstance(settings, OwnSettings)
        model = call_with(function_named(settings.name, "model"), settings.args, "model")
        if not isinstance(model, nn.Module):
            raise InputError(f"it must return an nn.Module or a LightningModule, not {model!r:.60}", key="model.name")
        if isinstance(model, LightningModule):
            self.config = lightning_module.with_lightnings_defaults(self.config)
            lightning_module.adopt(model, self.config, self.device, self.data_cache)
        else:
            lightning_module.refuse_the_older_package(model)
        if self.config.train.checkpointing:
            if not (enable := checkpointing_switch(model)):
                raise InputError(
                    "the model has no gradient_checkpointing_enable(). Use model.args", key="train.checkpointing"
                )
            enable()
        self._own_routers = {module: module.router for module in model.modules() if isinstance(module, Attention)}
        self.intercept(True)
        return model

    def intercept(self, on: bool) -> None:
        for module, own in self._own_routers.items():
            module.router = self.router if on else own
        redirect_to(self.router if on else None)
        torch.backends.mha.set_fastpath_enabled(not on)  # that path never calls SDPA

    def arguments(self, batch: Batch) -> dict[str, Any]:
        for router in self._own_routers.values() if self._as_is else ():
            router.begin(self.documents(batch))
        return super().arguments(batch)

    def set_mode(self, module: nn.Module) -> None:
        # Lightning trains each part in the mode that it finds, so a teacher stays in eval mode.
        if not (isinstance(module, LightningModule) and self.backward):
            super().set_mode(module)

    def new_loop(self, first_step: int = 0, last_step: int = -1) -> TrainingLoop:
        if isinstance(self.module, LightningModule):
            return ForwardingLoop(self, self.feed, first_step, last_step)
        return super().new_loop(first_step, last_step)

    def has_validation(self) -> bool:
        # A `training_step` is no stand-in for a `validation_step`, since it may advance the module's state.
        return super().has_validation() and (self._overrides("validation_step") or not self._overrides("training_step"))

    def require_trainable(self) -> list[str]:
        if not isinstance(module := self.module, LightningModule):
            return []
        hooks.require_trainable(module, has_own_data=self.config.data.own, has_held_out_data=super().has_validation())
        return lightning_module.notes_on_training(module)

    def notes(self) -> list[str]:
        if not (isinstance(self.module, LightningModule) and self.config.trains):
            return super().notes()
        return super().notes() + lightning_module.notes_on_steps(self.module, self.config)

    def build_again(self) -> bool:
        """A `training_step` may keep state where no snapshot finds it, such as in a metric or a helper object."""
        if not isinstance(self.module, LightningModule):
            return False
        if self.ranks.count > 1 and self.config.strategy == "ddp" and self.config.train.unused_weights is None:
            self._had_unused_weights = self.has_unused_weights()  # it takes a pass
        for name in ("module", "entry", "forward", "_own_routers"):
            vars(self).pop(name, None)
        gc.collect()  # the old one's memory is free before the new one needs it
        self.module  # noqa: B018
        self.use(self.backend)
        return True

    def has_unused_weights(self) -> bool:
        return super().has_unused_weights() if self._had_unused_weights is None else self._had_unused_weights

    def _overrides(self, method: str) -> bool:
        return isinstance(self.module, LightningModule) and is_overridden(method, self.module)

    @cached_property
    def entry(self) -> Callable[..., Any]:
        if not self._overrides("training_step"):
            return self.module
        step: Any = self.module.training_step
        takes_index = takes_batch_idx(step)

        def training_step(**batch: Any) -> Any:
            index = batch.pop(BATCH_INDEX, 0)  # a pass outside the loop stands for the first batch
            return step(batch, index) if takes_index else step(batch)

        return training_step

    def call_for_recording(self, arguments: dict[str, Any]) -> Any:
        if self.entry is self.module:
            try:
                inspect.signature(self.module.forward).bind(**arguments)
            except TypeError as error:
                raise InputError(
                    f"it is called as model(**batch), and a batch holds {', '.join(arguments)}: {error}. "
                    "Wrap it in a module whose forward has these names, or give data.name batches with its own",
                    key="model.name",
                ) from None
        try:
            with lightning_module.without_a_trainer(self.module, "training_step"):
                return super().call_for_recording(arguments)
        except ImportError as error:
            if not provide_for(error):
                raise
            raise RecordAgainError from error

    def own_optimizers(self) -> Any:
        if not self._overrides("configure_optimizers"):
            return None
        if not (optimizers := self.module.configure_optimizers()):  # type: ignore[operator]
            hooks.refuse({"configure_optimizers": "it returns no optimizer. Return one"})
        return optimizers

    def pieces(self, batch: Batch) -> None:
        return None

    def documents(self, batch: Batch) -> Lengths | None:
        return None if self.config.data.own else batch.lengths

    def built_in_batches(self, seed: int, split: Split | None = None) -> Batches:
        data = self.config.data
        sizes = [
            m.num_embeddings for m in self.module.modules() if isinstance(m, nn.Embedding) and m.num_embeddings > 2
        ]
        # Which table is the vocabulary is not known. Generated ids fit them all, and real ones must fit some.
        vocab = min([_BYTES, *sizes]) if data.name == "synthetic" else max(sizes, default=1 << 31)
        task = self._transformers_task
        objective: Objective = "masked" if task == "masked_lm" else "next"
        source = token_batches(data, vocab, objective, seed, self.data_cache, split)
        return Converted(source, partial(self._as_transformers_asks, task=task) if task else self._as_asked)

    @cached_property
    def _transformers_task(self) -> str | None:
        """The task of the transformers model that gets a batch's labels, if one does. It shifts them itself."""
        if not transformers_models(self.module):
            return None
        from attnbench.workloads.hf.labels import task_that_gets

        data = self.config.data
        batch = self._as_asked(
            token_batches(data.model_copy(update={"name": "synthetic"}), 2, "next", 0, self.data_cache)[0]
        )
        arguments = self.arguments(batch)
        while True:
            with (
                suppress(RecordAgainError),
                self.router.recording(),
                torch.no_grad(),
                self.precision.autocast(self.device),
            ):
                return task_that_gets(arguments["labels"], self.module, lambda: self.call_for_recording(arguments))

    def _as_transformers_asks(self, batch: Batch, task: str) -> Batch:
        tensors = self._as_asked(batch).tensors | {"labels": for_text(batch, task).tensors["labels"]}
        if batch.lengths.batching == "packed":
            # With a mask or a cache, transformers does not look for documents in `position_ids`.
            tensors.pop("attention_mask", None)
            if "use_cache" in self._parameters:
                tensors["use_cache"] = False
        return Batch(tensors, batch.lengths)

    @cached_property
    def _parameters(self) -> set[str]:
        """Those of `forward`; and where it passes further keywords on, as peft does, those of the model inside."""
        parameters = inspect.signature(self.module.forward).parameters
        passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        inner = transformers_models(self.module)[:1] if passes_on else []
        return {*parameters, *(name for model in inner for name in inspect.signature(model.forward).parameters)}

    def _as_asked(self, batch: Batch) -> Batch:
        tensors = {name: batch.tensors[name] for name in ("input_ids", "labels")}
        if "position_ids" in self._parameters:
            tensors["position_ids"] = batch.tensors["positions"]
        if "attention_mask" in self._parameters and batch.lengths.batching != "fixed":
            tensors["attention_mask"] = real_tokens(batch.lengths)
        return Batch(tensors, batch.lengths)

    def problems(self) -> list[Problem]:
        problems, batching = super().problems(), self.config.data.batching
        told = {"padded": "attention_mask", "packed": "position_ids"}.get(batching)
        if not told or told in self._parameters:
            return problems
        for problem in problems:
            if problem.batching == "fixed" and not (batching == "padded" and problem.pattern.hides_padding):
                raise InputError(
                    f"the model would attend across {batching} documents. "
                    f"Give its forward a parameter `{told}`, or let it hold attnbench's Attention module",
                    key="data.batching",
                )
        return problems

    def why_no_call(self) -> str:
        modules = list(self.module.modules())
        if any(isinstance(module, Attention) for module in modules):
            return "Its Attention modules are not called, or are given a plan of their own"
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            return "Calls inside TorchScript cannot be redirected"
        return (
            "It must call scaled_dot_product_attention, flex_attention, varlen_attn, flash-attn, xformers or NATTEN, "
            "hold attnbench.attention.Attention, or write out a softmax(q @ k) @ v that a kernel can compute"
        )
