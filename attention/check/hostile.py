"""Inputs that most models never meet, and some do. A backend that fails on them is fragile, not wrong."""

from collections.abc import Iterator

from attnbench.attention.check.case import OUTPUT, Case, Inputs, WrongError, circumstances
from attnbench.attention.check.tolerance import compare_rows

_SHIFT = 128  # exp of it overflows fp32, and exp of its negative vanishes


def fragilities(case: Case) -> list[str]:
    """Say on which hostile inputs the backend fails. It has passed the check on ordinary ones."""
    steady, found = case.without_dropout(), []
    for circumstance, inputs in _hostile_inputs(steady):
        try:
            with circumstances(circumstance):
                results = steady.candidate(inputs)
                if circumstance == _BLIND:
                    # Kernels differ in what such a query gives. Any finite value will do, since nothing reads it.
                    results[OUTPUT] = results[OUTPUT] * (inputs.output_gradient != 0).any(-1, keepdim=True)
                compare_rows(steady, inputs, results, steady.sample, largest_score=_SHIFT)
        except WrongError as error:
            found.append(str(error))
    return found


_BLIND = "where a query sees no key"


def _hostile_inputs(case: Case) -> Iterator[tuple[str, Inputs]]:
    problem = case.problem
    if problem.pattern.test_score_deviation is None:
        return
    for sign in (-1, 1) if problem.qk_dim > 1 and not problem.pattern.softcap else ():
        # One channel adds the same number to every score, which softmax ignores.
        inputs, size = case.random_inputs(), (_SHIFT / problem.scale) ** 0.5
        inputs.q[..., -1], inputs.k[..., -1] = size, sign * size
        yield f"with all scores near {sign * _SHIFT:+}", inputs
    masks = [operand for operand in problem.pattern.operands if operand.values in ("mask", "additive mask")]
    if masks:
        inputs = case.random_inputs()
        blind = slice(min(1, case.lengths.width - 1), None, 7)
        inputs.operands[masks[0].name][:, :, blind] = False if masks[0].values == "mask" else float("-inf")
        inputs.output_gradient[:, blind] = 0
        yield _BLIND, inputs
