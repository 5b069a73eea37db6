"""The arithmetic that a pattern needs, whatever a kernel spends on it."""

import math

import torch

from attnbench.attention.layout.masks import axis_span, mask_in_strips, real_tokens, sequence_span, whole_mask_mod
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Problem

_HOST = torch.device("cpu")


def score_pairs(pattern: Pattern, lengths: Lengths, heads: int = 1, device: torch.device = _HOST) -> int:
    """How many pairs of a real query and a key the pattern allows, over all heads."""
    if pattern.has_mask_mod:
        return _pairs_of_a_mask_mod(pattern, lengths, heads, device)
    if pattern.neighborhood:
        spans = [axis_span(*axis) for axis in pattern.neighborhood.axes]
        return heads * len(lengths.rows) * math.prod(int((span.stop - span.first).sum()) for span in spans)
    span = sequence_span(pattern, lengths)
    return heads * int(((span.stop - span.first) * real_tokens(lengths)).sum())


def _pairs_of_a_mask_mod(pattern: Pattern, lengths: Lengths, heads: int, device: torch.device) -> int:
    shape = (len(lengths.rows), heads, lengths.width, lengths.keys)
    keys = [strip.sum(-1) for strip in mask_in_strips(whole_mask_mod(pattern, lengths, device), shape, device)]
    return int((torch.cat(keys, dim=2).cpu().expand(shape[:3]) * real_tokens(lengths)[:, None]).sum())


def forward_flops(problem: Problem, lengths: Lengths) -> int:
    if problem.pattern.score == "linear":
        # Each token adds to a running sum of k ⊗ v and of k, and reads from both.
        return 4 * lengths.tokens * problem.heads * problem.qk_dim * (problem.v_dim + 1)
    return 2 * score_pairs(problem.pattern, lengths, problem.heads, problem.device) * (problem.qk_dim + problem.v_dim)
