"""Finds out whether it is transformers that computes the loss of a model that the user built."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class _FoundError(Exception):
    """Ends the forward pass, with the model that got the labels."""


def task_that_gets(labels: Tensor, module: nn.Module, forward_pass: Callable[[], object]) -> str | None:
    """Run a forward pass, and give the task of the first transformers model inside `module` that gets these labels."""

    def watched(model: PreTrainedModel) -> Callable[..., Any]:
        forward = model.forward

        @wraps(forward)
        def call(*arguments: Any, **named: Any) -> Any:
            given = inspect.signature(forward).bind_partial(*arguments, **named).arguments.get("labels")
            if isinstance(given, Tensor) and torch.equal(given.to(labels), labels):
                raise _FoundError(model)
            return forward(*arguments, **named)

        return call

    models = [inner for inner in module.modules() if isinstance(inner, PreTrainedModel)]
    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for model in models:  # not by a hook, since peft calls `forward` directly
            stack.enter_context(patch.object(model, "forward", watched(model)))
        try:
            forward_pass()
        except _FoundError as found:
            return _task_of(found.args[0])
    return None


def _task_of(model: PreTrainedModel) -> str | None:
    if any(kind.__name__.endswith("ForMaskedLM") for kind in type(model).__mro__):
        return "masked_lm"
    if not model.can_generate():
        return None
    return "seq2seq" if model.config.is_encoder_decoder else "causal_lm"
