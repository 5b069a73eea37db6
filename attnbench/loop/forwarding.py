"""Forwards the Trainer's hooks to a user's LightningModule, in the order in which Lightning calls them.

The Trainer trains a module of ours that holds the user's, since a step's attention is planned, and its forward pass
compiled, outside the user's code. `hooks.py` lists what is forwarded.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from attnbench.data.batch import Batch
from attnbench.loop import hooks, phases
from attnbench.loop.trainer import Arguments, TrainingLoop, TrainingModule

# The name under which a workload's entry takes `batch_idx`, beside the batch's own names.
BATCH_INDEX = "attnbench_batch_idx"
LOGGED_LOSSES = ("val_loss", "val/loss", "validation_loss")


def takes_batch_idx(step: Any) -> bool:
    return is_param_in_hook_signature(step, "batch_idx", min_args=2)


class ForwardingModule(TrainingModule):
    model: LightningModule

    def overrides(self, hook: str) -> bool:
        return is_overridden(hook, self.model)

    def on_fit_start(self) -> None:
        self.model.on_fit_start()

    def on_train_start(self) -> None:
        super().on_train_start()
        self.model.on_train_start()

    def on_train_epoch_start(self) -> None:
        """Only a timing gets here with this hook overridden. Its steps may need what the hook sets."""
        self.model.on_train_epoch_start()

    def on_train_batch_start(self, arguments: Arguments, batch_idx: int) -> None:
        if self.model.on_train_batch_start(arguments.named, batch_idx) == -1:
            hooks.refuse({"on_train_batch_start": "it returned -1 to end the epoch, and there are no epochs"})

    def training_step(self, arguments: Arguments, batch_index: int) -> Any:
        index = {BATCH_INDEX: batch_index} if self.overrides("training_step") else {}
        phases.begin("forward")
        output = self.workload.output(arguments.named | index)
        loss = self.workload.loss_in(output)
        phases.begin("backward")
        return output if isinstance(output, Mapping) else loss  # `on_train_batch_end` gets the other entries too

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        self.model.on_before_zero_grad(optimizer)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clear the gradients as late as Lightning does, since the hooks until then may read them."""
        if self.keeps_gradients:
            optimizer.zero_grad(set_to_none=False)
        else:
            self.model.optimizer_zero_grad(epoch, batch_idx, optimizer)

    def on_before_backward(self, loss: Tensor) -> None:
        self.model.on_before_backward(loss)

    def backward(self, loss: Tensor, *arguments: Any, **named: Any) -> None:
        self.model.backward(loss, *arguments, **named)

    def on_after_backward(self) -> None:
        self.model.on_after_backward()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        phases.begin("optimizer")
        self.unscale(optimizer)
        self.model.on_before_optimizer_step(optimizer)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if self.overrides("configure_gradient_clipping"):
            self.model.configure_gradient_clipping(
                optimizer, gradient_clip_val=gradient_clip_val, gradient_clip_algorithm=gradient_clip_algorithm
            )
        else:
            self.clip(parameter for group in optimizer.param_groups for parameter in group["params"])

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        self.model.optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    def configure_optimizers(self) -> Any:
        # Lightning accepts a scheduler that is not torch's only if this module overrides the hook too.
        if self.overrides("lr_scheduler_step"):
            self.lr_scheduler_step = self.model.lr_scheduler_step  # type: ignore[method-assign]
        return super().configure_optimizers()

    def validation_step(self, arguments: Arguments, batch_index: int = 0) -> Any:
        if not self.overrides("validation_step"):
            return super().validation_step(arguments)
        step = self.model.validation_step
        return step(arguments.named, batch_index) if takes_batch_idx(step) else step(arguments.named)


class ForwardingLoop(TrainingLoop):
    module: ForwardingModule
    module_type = ForwardingModule

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.gradient_clip_val = self.workload.config.train.clip or None  # the module's `clip_gradients` reads it

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning calls a module's hook after its callbacks, and by then the step has been timed and saved.
        self.module.model.on_train_batch_end(dict(outputs), batch.named, batch_idx)
        if trainer.should_stop:
            hooks.refuse({"trainer.should_stop": "attnbench decides when the steps end. Set train.steps"})
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def validation_losses(self, batches: Iterable[Batch]) -> list[Tensor]:
        model = self.module.model
        modes = {module: module.training for module in model.modules()}
        self.trainer.validating = True
        if not self.module.keeps_gradients:
            model.on_validation_model_zero_grad()
        model.on_validation_model_eval()
        model.on_validation_start()
        model.on_validation_epoch_start()
        losses = [self._validation_loss(batch, index) for index, batch in enumerate(batches)]
        model.on_validation_epoch_end()
        model.on_validation_end()
        if self.module.overrides("on_validation_model_train"):
            model.on_validation_model_train()
        else:
            for module, training in modes.items():
                module.training = training
        self.trainer.training = True
        return [loss for loss in losses if loss is not None]

    def _validation_loss(self, batch: Batch, index: int) -> Tensor | None:
        """Validate one batch. Its loss is what the step returns, or else what it logs."""
        model, arguments = self.module.model, Arguments(self.workload.arguments(batch))
        logged: dict[str, Any] = {}
        model.on_validation_batch_start(arguments.named, index)
        with (
            patch.object(model, "log", lambda name, value, *_, **__: logged.update({name: value})),
            patch.object(model, "log_dict", lambda dictionary, *_, **__: logged.update(dictionary)),
        ):
            output = self.trainer.strategy.validation_step(arguments, index)
        model.on_validation_batch_end(output, arguments.named, index)
        returned = output.get("loss") if isinstance(output, Mapping) else output
        for value in (returned, *map(logged.get, LOGGED_LOSSES)):
            if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1):
                return torch.as_tensor(value, device=self.workload.device).reshape(())
        return None

    def end_training(self) -> None:
        self.module.model.on_train_end()
        self.module.model.on_fit_end()

    def tear_down(self) -> None:
        self.module.model.teardown(stage=TrainerFn.FITTING)
