"""The arithmetic that a pattern needs, whatever a kernel spends on it."""

import math

from attnbench.attention.layout.masks import axis_span, real_tokens, sequence_span
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Problem


def score_pairs(pattern: Pattern, lengths: Lengths) -> int:
    """How many pairs of a real query and a key the pattern allows, for one head."""
    if pattern.neighborhood:
        spans = [axis_span(*axis) for axis in pattern.neighborhood.axes]
        return len(lengths.rows) * math.prod(int((span.stop - span.first).sum()) for span in spans)
    span = sequence_span(pattern, lengths)
    return int(((span.stop - span.first) * real_tokens(lengths)).sum())


def forward_flops(problem: Problem, lengths: Lengths) -> int:
    if problem.pattern.score == "linear":
        # Each token adds to a running sum of k ⊗ v and of k, and reads from both.
        return 4 * lengths.tokens * problem.heads * problem.qk_dim * (problem.v_dim + 1)
    return 2 * score_pairs(problem.pattern, lengths) * problem.heads * (problem.qk_dim + problem.v_dim)
