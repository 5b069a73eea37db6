"""Makes a backend's plans, and keeps the latest ones."""

from functools import lru_cache

import torch

from attnbench.attention.backend import Backend
from attnbench.attention.lengths import Lengths
from attnbench.attention.plan import Plan
from attnbench.attention.problem import Problem

_SHAPES = 8  # of rows without documents, as in a model whose stages have different lengths


class Planner:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._require = lru_cache(maxsize=64)(backend.require)
        self._for_rows = lru_cache(maxsize=_SHAPES)(self._plan)
        # Documents seldom come again, and a dense mask is large.
        self._for_documents: dict[Problem, tuple[Lengths, Plan]] = {}

    def __call__(self, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching == "fixed":
            return self._for_rows(problem, lengths)
        latest = self._for_documents.get(problem)
        if latest is None or latest[0] != lengths:
            latest = self._for_documents[problem] = (lengths, self._plan(problem, lengths))
        return latest[1]

    def _plan(self, problem: Problem, lengths: Lengths) -> Plan:
        self._require(problem)
        # A plan outlives its forward pass, so it must not be made of inference tensors.
        with torch.inference_mode(False):
            return self.backend.plan(problem, lengths)
