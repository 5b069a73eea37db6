"""Finds the module that carries one packed document into the next. A script imports this, so it loads no Lightning.

`leaking_module` changes one document's tokens, and looks at what each module then gives for the next document. A model
comes to it through `documents.py`, and a script through `script/packed_passes.py`.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnbench.data.packing import Neighbours
from attnbench.workloads.hf.finding import transformers_models

_TOKENS = 8  # of the second document; a convolution or a fading state shows most in its first ones
_LEAK = 1e-4  # in fp32, far above what another order of summation does
_ROUNDINGS = 4  # in half precision, an expert that gets another number of tokens rounds the same token otherwise
_PLACEHOLDERS = 4  # so many equal tokens in a row stand for an image or a sound

Outputs = list[tuple[str, Tensor]]


class UntestedError(Exception):
    """Whether documents leak cannot be told. The message says why."""


def untested_note(why: str) -> str:
    return f"The batches pack documents, and whether one changes the next was not tested: {why}."


def leak_in_words(model: nn.Module, inputs: Mapping[str, Any], pair: Neighbours, module: str) -> str:
    leak = f"{pair.sign}, yet one document changes the next, first in {module}"
    theirs, mask = transformers_models(model), inputs.get("attention_mask")
    if not theirs:
        return f"{leak}. Tell that module where documents end, or pad them"
    if inputs.get("position_ids") is None:
        return f"{leak}. Give transformers `position_ids` that start again, and no `attention_mask`"
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return f"{leak}. With an `attention_mask`, even one of all ones, transformers ignores packing: leave it out"
    asked = inputs.get("use_cache")
    if mask is None and (getattr(theirs[0].config, "use_cache", False) if asked is None else asked):
        return f"{leak}. With a cache, transformers ignores packing: pass use_cache=False"
    return f"{leak}. Tell that module where documents end, or pad them"


def leaking_module(
    model: nn.Module, run: Callable[[Tensor], object], tokens: Tensor, pair: Neighbours, *, keeps_special_tokens: bool
) -> str | None:
    """Name the first module whose output for the second document depends on the first.

    `run` makes a forward pass with the tokens that it is given, each time from the same state and random state.
    """
    changed = _with_another_first_document(tokens, pair, keeps_special_tokens)
    # Always all three, since the ranks of a sharded model must make as many passes.
    before, after, again = (_outputs(model, partial(run, x.clone()), pair) for x in (tokens, changed, tokens))
    if torch.equal(changed, tokens):
        raise UntestedError("a batch has too few different tokens")
    if not before:
        raise UntestedError("no module of the model gives one vector for each token")
    module = _first_that_differs(before, after)
    if module and _first_that_differs(before, again):
        raise UntestedError("the model gives other results each time, from the same inputs and seed")
    return module


def _with_another_first_document(tokens: Tensor, pair: Neighbours, keeps_special_tokens: bool) -> Tensor:
    changed = tokens.clone()
    row = changed[pair.row] if len(pair.shape) == 2 else changed
    first = row[pair.first.start : pair.first.stop]
    if tokens.is_floating_point():
        first.copy_(first.roll(1, 0).neg())
        return changed
    special = _special_tokens(row, pair) if keeps_special_tokens else row[:0]
    # Other tokens of this batch are surely in the vocabulary.
    others = tokens[~torch.isin(tokens, special)].unique()
    if len(others) > 1:
        following = others[(torch.searchsorted(others, first.contiguous()) + 1) % len(others)]
        first.copy_(first.where(torch.isin(first, special), following))
    return changed


def _special_tokens(row: Tensor, pair: Neighbours) -> Tensor:
    """Tokens that a model may count or look for: those that begin or end both documents, and placeholders."""
    ends = torch.stack([row[[each[0], each[-1]]] for each in (pair.first, pair.second)])
    values, counts = row.unique_consecutive(return_counts=True)
    return torch.cat([ends[0][ends[0] == ends[1]], values[counts >= _PLACEHOLDERS]])


def _first_that_differs(before: Outputs, after: Outputs) -> str | None:
    differences = [
        (name, float((first.float() - second.float()).norm() / first.float().norm()), first.dtype)
        for (name, first), (other, second) in zip(before, after, strict=False)
        if name == other and first.shape == second.shape
    ]
    # The last output decides, since an inner one may have as many channels as tokens, and put them first.
    if not differences or not differences[-1][1] > _LEAK:
        return None
    # A leak sets in with a jump. Rounding begins small, and may grow from layer to layer.
    name, difference, dtype = next(each for each in differences if each[1] > _LEAK)
    return name if difference > _ROUNDINGS * torch.finfo(dtype).eps else None


def _outputs(model: nn.Module, run: Callable[[], object], pair: Neighbours) -> Outputs:
    """What each module gives for the second document's first tokens, in the order in which they finish."""
    found: Outputs = []
    rows, width = (1, *pair.shape)[-2:]
    widths = (width, width - 1)  # a model may cut its last token off, which is only a target
    tokens = slice(pair.second.start, pair.second[:_TOKENS].stop)

    def note(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if not (isinstance(output, Tensor) and output.is_floating_point()) or output.is_nested:
            return
        # Only [rows, tokens, channels]: a mixture of experts also has tensors whose rows are any tokens.
        output = output[None] if len(pair.shape) == 1 and output.ndim == 2 else output
        if output.ndim == 3 and len(output) == rows and output.shape[1] in widths:
            found.append((name, output[pair.row, tokens].detach().clone()))
        elif output.ndim == 3 and output.shape[1] == rows and len(output) in widths:
            found.append((name, output[tokens, pair.row].detach().clone()))

    with ExitStack() as stack:
        for name, module in model.named_modules():
            label = f"{name or 'the model'} ({type(module).__name__})"
            stack.enter_context(module.register_forward_hook(partial(note, label)))
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            run()
    return found
