"""Says which hooks of a user's LightningModule are called, and refuses the others by name.

The hooks are read from Lightning's classes, so one that a later Lightning adds is refused until it is listed here.
`forwarding.py` makes the calls.
"""

import inspect

from lightning.pytorch import LightningModule
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from attnbench.errors import InputError

AT_BUILD = ("prepare_data", "setup", "configure_model")
AT_THE_START = ("on_fit_start", "on_train_start")
_IN_A_STEP = (
    *("on_train_batch_start", "training_step", "on_before_zero_grad", "optimizer_zero_grad", "on_before_backward"),
    *("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
    *("lr_scheduler_step", "on_train_batch_end"),
)
_IN_A_VALIDATION = (
    *("on_validation_model_zero_grad", "on_validation_model_eval", "on_validation_start", "on_validation_epoch_start"),
    *("on_validation_batch_start", "validation_step", "on_validation_batch_end", "on_validation_epoch_end"),
    *("on_validation_end", "on_validation_model_train"),
)
_AT_THE_END = ("on_train_end", "on_fit_end", "teardown")
HONOURED = (*AT_BUILD, "configure_optimizers", *AT_THE_START, *_IN_A_STEP, *_IN_A_VALIDATION, *_AT_THE_END)
# `data` takes their place, as loaders that are passed to `Trainer.fit` do.
LOADERS = ("train_dataloader", "val_dataloader")

# Each with the way out.
_REFUSED = {
    **dict.fromkeys(
        ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
        "attnbench moves the batches itself. Do this in the function of data.name, or in training_step",
    ),
    "configure_callbacks": "attnbench runs no callbacks. Do their work in the module's own hooks",
    "configure_sharded_model": "Lightning has deprecated it. Use configure_model",
}
# These are no part of a step, so a timing is right without them.
_REFUSED_BY_FIT = {
    **dict.fromkeys(
        ("on_train_epoch_start", "on_train_epoch_end"),
        "fit has no epochs. Use on_train_start, on_train_end, or on_train_batch_end with batch_idx",
    ),
    **dict.fromkeys(
        ("on_save_checkpoint", "on_load_checkpoint"),
        "fit's checkpoint holds only the module's state dict. Keep that state in buffers",
    ),
}
# The user's code calls these, and the Trainer does not.
_NO_HOOKS = (
    *("forward", "optimizers", "lr_schedulers", "print", "log", "log_dict", "all_gather", "manual_backward"),
    *("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer", "clip_gradients", "freeze", "unfreeze"),
    *("to_onnx", "to_torchscript", "to_tensorrt", "load_from_checkpoint"),
)
_REMOVED_FROM_LIGHTNING = ("training_epoch_end", "validation_epoch_end")


def hooks_of_a_fit() -> list[str]:
    """List what `Trainer.fit` may call on a module."""
    return [
        name
        for kind in (LightningModule, ModelHooks, DataHooks, CheckpointHooks)
        for name, member in vars(kind).items()
        if inspect.isfunction(member) and not name.startswith("_") and name not in _NO_HOOKS
        if {"test", "predict"}.isdisjoint(name.split("_"))
    ]


def overridden(module: LightningModule, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if is_overridden(name, module)]


def require_timeable(module: LightningModule) -> None:
    """Raise InputError if a step here would not be the step that Lightning makes."""
    if not module.automatic_optimization:
        raise InputError("a LightningModule with manual optimization cannot be timed. Return a loss", key="model.name")
    others = tuple(name for name in hooks_of_a_fit() if name not in (*HONOURED, *LOADERS, *_REFUSED_BY_FIT))
    reasons = {name: _REFUSED.get(name, "attnbench does not know this hook") for name in overridden(module, others)}
    reasons |= {name: "Lightning 2 has removed it" for name in _REMOVED_FROM_LIGHTNING if hasattr(module, name)}
    for name in ("training_step", "validation_step"):
        if is_param_in_hook_signature(getattr(module, name), "dataloader_iter", explicit=True):
            reasons[name] = "it takes dataloader_iter, and attnbench plans attention for each batch. Take the batch"
    refuse(reasons)


def require_trainable(module: LightningModule, *, has_own_data: bool, has_held_out_data: bool) -> None:
    """Raise InputError if `fit` would leave out a hook that Lightning calls."""
    reasons = {name: why for name, why in _REFUSED_BY_FIT.items() if is_overridden(name, module)}
    if not has_own_data:
        why = "the batches come from `data`. Return yours from a function, and set data.name to FILE.py:FUNCTION"
        reasons |= dict.fromkeys(overridden(module, LOADERS), why)
    if is_overridden("validation_step", module) and not has_held_out_data:
        reasons["validation_step"] = "there is no held-out data. Give the function of data.name a parameter `split`"
    refuse(reasons)


def refuse(reasons: dict[str, str]) -> None:
    """Name all the hooks at once, so that the user does not find them one run at a time."""
    sentences = [
        f"{', '.join(name for name in reasons if reasons[name] == why)} cannot be honoured: {why}"
        for why in dict.fromkeys(reasons.values())
    ]
    if sentences:
        raise InputError(f"the LightningModule's {'. '.join(sentences)}", key="model.name")
