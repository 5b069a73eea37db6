"""Gets a user's LightningModule ready as Lightning's Trainer would, and says where attnbench's training differs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from attnbench.config.schema import CellConfig
from attnbench.errors import InputError
from attnbench.loop import hooks


def with_lightnings_defaults(config: CellConfig) -> CellConfig:
    """Lightning clips no gradient unless it is told to."""
    if "clip" in config.train.model_fields_set:
        return config
    return config.model_copy(update={"train": config.train.model_copy(update={"clip": None})})


def adopt(model: LightningModule, config: CellConfig, device: torch.device, data_cache: Path) -> None:
    """Refuse what cannot be honoured, and call the hooks that finish building the model."""
    hooks.require_timeable(model)
    changed = config.train.model_dump(include={"lr", "warmup"}, exclude_defaults=True)
    if changed and is_overridden("configure_optimizers", model):
        key = next(iter(changed))
        raise InputError("the LightningModule makes its own optimizer. Pass this in model.args", key=f"train.{key}")
    if config.compile.cuda_graphs and config.train.accumulate > 1:
        clearing = hooks.overridden(model, ("optimizer_zero_grad", "on_validation_model_zero_grad"))
        why = "CUDA graphs accumulate into gradients that must stay allocated. Use compile: inductor"
        hooks.refuse(dict.fromkeys(clearing, why))
    # The timed loop has no logger, and Lightning's `log` breaks the graph.
    model.log = model.log_dict = lambda *_, **__: None  # type: ignore[method-assign,assignment]
    if is_overridden("prepare_data", model):
        # Cells and ranks are built side by side, and the hook expects to be alone.
        with FileLock(data_cache.with_name("prepare-data.lock")), without_a_trainer(model, "prepare_data"):
            model.prepare_data()
    model.to(device)  # `setup` may read `self.device`
    with without_a_trainer(model, "setup"):
        model.setup(stage=TrainerFn.FITTING)
    with without_a_trainer(model, "configure_model"):
        model.configure_model()


def refuse_the_older_package(model: nn.Module) -> None:
    """Its modules are of another class, and would be trained through `forward`, without any of their hooks."""
    if any(kind.__module__ == "pytorch_lightning.core.module" for kind in type(model).__mro__):
        raise InputError(
            "it returns a LightningModule of pytorch_lightning. Import that class from lightning.pytorch",
            key="model.name",
        )


@contextmanager
def without_a_trainer(model: nn.Module, hook: str) -> Iterator[None]:
    """Explain the errors of a hook that is called before the module has a Trainer."""
    try:
        yield
    except RuntimeError as error:
        if "is not attached to a" not in str(error):
            raise
        raise InputError(
            f"{hook} uses the Trainer or its optimizers, which the check runs without. "
            "Put that line under `if self._trainer:`" + (", and in on_fit_start" if hook in hooks.AT_BUILD else ""),
            key="model.name",
        ) from error
    except AttributeError as error:
        earlier = (*hooks.AT_THE_START, "on_train_epoch_start", "on_train_batch_start")
        skipped = hooks.overridden(model, earlier) if isinstance(model, LightningModule) else []
        if hook != "training_step" or not skipped:
            raise
        raise InputError(
            f"{hook} failed: {error}. The check calls it without {', '.join(skipped)}. "
            "If that sets the attribute, give it a first value in __init__ or setup",
            key="model.name",
        ) from error


def notes_on_steps(model: LightningModule, config: CellConfig) -> list[str]:
    notes = []
    if config.train.clip is None and not is_overridden("configure_gradient_clipping", model):
        notes.append("As under Lightning, a LightningModule's gradients are not clipped unless train.clip is set.")
    if not is_overridden("configure_optimizers", model):
        notes.append("The LightningModule has no configure_optimizers, so it gets attnbench's AdamW and schedule.")
    return notes


def notes_on_training(model: LightningModule) -> list[str]:
    notes = []
    if loaders := hooks.overridden(model, hooks.LOADERS):
        notes.append(f"The batches of data.name take the place of the LightningModule's {' and '.join(loaders)}.")
    if is_overridden("training_step", model) and not is_overridden("validation_step", model):
        notes.append("The LightningModule has no validation_step, so it is not validated.")
    return notes
