"""Packed documents must be independent. That needs no reference, so it also finds a leak that the reference shares."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnbench.attention.check.oracle import Oracle
from attnbench.data.batch import Batch
from attnbench.verify.model_check import from_one_state, in_fp32
from attnbench.workloads.model import ModelWorkload

_TOKENS = 8  # of the second document; a convolution or a fading state shows most in its first ones
_LEAK = 1e-4  # in fp32, far above what another order of summation does


def leak_between_documents(workload: ModelWorkload, batch: Batch) -> str | None:
    """Change one document's tokens, and name the first module whose output for the next document changes."""
    lengths, ids = workload.intended_documents(batch), batch.tensors.get("input_ids")
    rows = [[size for size in row if size] for row in lengths.rows] if lengths else []
    row = next((number for number, sizes in enumerate(rows) if len(sizes) > 1), None)
    if row is None or not isinstance(ids, Tensor) or len(tokens := ids.unique()) < 2:
        return None
    border, size = rows[row][:2]
    changed = ids.clone()
    # Other tokens of this batch are surely in the vocabulary.
    changed[row, :border] = tokens[(torch.searchsorted(tokens, ids[row, :border].contiguous()) + 1) % len(tokens)]
    pair = [batch, Batch(batch.tensors | {"input_ids": changed}, batch.lengths)]
    if workload.cut(batch) is not batch:
        pair, row = [each.take(slice(row, row + 1)) for each in pair], 0
    workload.module.eval()
    workload.use(Oracle(torch.float32))
    with in_fp32(workload):
        before, after = (_outputs(workload, each, row, slice(border, border + min(size, _TOKENS))) for each in pair)
    differing = [
        name if first.shape == second.shape and (first - second).norm() > _LEAK * first.norm() else None
        for (name, first), (_, second) in zip(before, after, strict=False)
    ]
    # The last output decides, since an inner one may have as many channels as tokens, and put them first.
    return next(filter(None, differing)) if differing and differing[-1] else None


def _outputs(workload: ModelWorkload, batch: Batch, row: int, tokens: slice) -> list[tuple[str, Tensor]]:
    """What each module gives for these tokens, in the order in which they finish."""
    shape, found = batch.tensors["input_ids"].shape, []

    def note(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        # Only [rows, tokens, channels]: a mixture of experts also has tensors whose rows are any tokens.
        if isinstance(output, Tensor) and output.is_floating_point() and output.ndim == 3:
            if output.shape[:2] == shape:
                found.append((name, output[row, tokens].clone()))
            elif output.shape[1::-1] == shape:
                found.append((name, output[tokens, row].clone()))

    with ExitStack() as stack:
        for name, module in workload.module.named_modules():
            stack.enter_context(module.register_forward_hook(partial(note, f"{name} ({type(module).__name__})")))
        arguments = workload.arguments(batch)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), from_one_state(workload, noisy=False):
            workload.entry(**arguments)
    return found
