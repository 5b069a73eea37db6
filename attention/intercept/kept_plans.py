"""The plans that a router has made, kept by the signature of their calls so that compiled code finds them."""

from typing import NamedTuple, Self

import torch

from attnbench.attention.backend import Plan
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Problem

Shape = tuple[int, int, int]  # rows, queries, keys


class Signature(NamedTuple):
    """The part of a Problem that a call's tensors tell. It is a tuple, since a graph can build and compare those."""

    pattern: Pattern
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    dtype: torch.dtype
    device: torch.device
    cross: bool

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(*(getattr(problem, name) for name in cls._fields))


class Kept(NamedTuple):
    signature: Signature
    plan: Plan
    shape: Shape | None  # None if the plan serves any


class KeptPlans:
    """A graph depends only on the plans up to its own, so a later plan does not make it compile again.

    That is why they are numbered in a dict: Dynamo guards a list's length. They are compared one by one, since sizes
    can be symbols in a graph, and those have no hash.
    """

    def __init__(self) -> None:
        self._entries: dict[int, Kept] = {}

    def add(self, signature: Signature, plan: Plan, shape: Shape | None = None) -> None:
        self._entries[len(self._entries)] = Kept(signature, plan, shape)

    def has(self, signature: Signature) -> bool:
        return any(kept.signature == signature for kept in self._entries.values())

    def find(self, signature: Signature, shape: Shape | None = None) -> Kept | None:
        number = 0
        while number in self._entries:
            kept = self._entries[number]
            if kept.signature == signature and (kept.shape is None or kept.shape == shape):
                return kept
            number += 1
        return None
