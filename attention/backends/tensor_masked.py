"""What the kernels share that take every mask and bias as one tensor to add to the scores."""

from dataclasses import replace

from attnbench.attention.backend import Plan
from attnbench.attention.layout.bias import additive, with_alibi
from attnbench.attention.layout.masks import dense_mask
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem


def prepared(plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
    plan = replace(plan, mask=dense_mask(problem.pattern, lengths, problem.device, problem.heads))
    return plan if problem.pattern.operands else as_one_bias(plan)  # or the kernel would convert it in every layer


def as_one_bias(plan: Plan) -> Plan:
    bias = with_alibi(plan.bias, plan.alibi_slopes, plan.width)
    return replace(plan, bias=additive(plan.mask, bias, plan.dtype), mask=None, alibi_slopes=None)
