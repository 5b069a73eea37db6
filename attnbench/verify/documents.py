"""Packed documents must be independent. That needs no reference, so it also finds a leak that the reference shares.

`leak_between_documents` puts a model and its batch through the probe of `leaks.py`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from attnbench.attention.backend import Plan, UnavailableError
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem
from attnbench.data.batch import Batch
from attnbench.data.packing import Neighbours, neighbours_in
from attnbench.verify.leaks import leak_in_words, leaking_module
from attnbench.verify.model_check import from_one_state, in_fp32
from attnbench.workloads.model import ModelWorkload


class _WithoutDropout(Oracle):
    """A model may ask for dropout even in eval mode."""

    def require(self, problem: Problem) -> None:
        super().require(_without_dropout(problem))

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        return super().plan(_without_dropout(problem), lengths)


def _without_dropout(problem: Problem) -> Problem:
    return replace(problem, pattern=replace(problem.pattern, dropout=0.0))


def leak_between_documents(workload: ModelWorkload, batch: Batch) -> str | None:
    """Say how the user's own batches leak. Packing that attnbench asked for and the model cannot do is a refusal."""
    is_own = workload.config.data.own
    if not (pair := neighbours_in(batch.tensors) if is_own else _neighbours_by_lengths(batch)):
        return None
    if len(pair.shape) == 2 and workload.cut(batch) is not batch:
        batch, pair = batch.take(slice(pair.row, pair.row + 1)), pair._replace(row=0, shape=(1, pair.shape[1]))

    def run(tokens: Tensor) -> None:
        arguments = workload.arguments(Batch(batch.tensors | {pair.tokens: tokens}, batch.lengths))
        with from_one_state(workload, noisy=False):
            workload.entry(**arguments)

    workload.module.eval()
    workload.use(_WithoutDropout(torch.float32))
    with in_fp32(workload):
        module = leaking_module(workload.module, run, batch.tensors[pair.tokens], pair, keeps_special_tokens=is_own)
    if module and not is_own:
        reason = f"the model carries one packed document into the next, first in {module}. Use data.batching: padded"
        raise UnavailableError("unsupported", reason)
    return module and leak_in_words(workload.module, batch.tensors, pair, module)


def _neighbours_by_lengths(batch: Batch) -> Neighbours | None:
    rows = [[size for size in row if size] for row in batch.lengths.rows] if batch.lengths.batching == "packed" else []
    row = next((number for number, sizes in enumerate(rows) if len(sizes) > 1), None)
    if row is None or not isinstance(ids := batch.tensors.get("input_ids"), Tensor):
        return None
    border, size = rows[row][:2]
    return Neighbours("input_ids", tuple(ids.shape), row, range(border), range(border, border + size), "")
