"""An exact test of the mask. A tolerance cannot do that job: one missing key in a thousand hides in rounding."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from attnbench.attention.check.case import DV, OUTPUT, Case, Inputs, WrongError

_FAINT = 0.01  # under ALiBi a distant key is seen, and yet its weight vanishes in a kernel


def probe_inputs(case: Case) -> Inputs:
    """Equal scores, and one token in each channel of v and of the output gradient.

    A channel of the output is then zero exactly where a query does not see that token, and likewise for dv.
    """
    inputs = case.random_inputs()
    if case.problem.pattern.test_score_deviation is None:
        inputs = replace(inputs, q=torch.ones_like(inputs.q), k=torch.ones_like(inputs.k))
    else:
        inputs = replace(inputs, q=torch.zeros_like(inputs.q))
    output_gradient = _one_hot(case, inputs.output_gradient) * case.real[..., None, None]
    return replace(inputs, v=_one_hot(case, inputs.v), output_gradient=output_gradient)


def _one_hot(case: Case, like: Tensor) -> Tensor:
    rows, width, heads, channels = like.shape
    tokens = torch.randint(width, (rows, heads * channels), generator=case.generator, device=like.device)
    for row, sizes in enumerate(case.lengths.of_keys.rows):
        edges = [0, width, *accumulate(sizes), case.problem.pattern.window or 0, 64, 128]
        near = list(dict.fromkeys(t for edge in edges for t in (edge - 1, edge) if 0 <= t < width))
        near = near[: heads * channels // 2]
        tokens[row, : len(near)] = torch.tensor(near, device=like.device)
    # 64, so that a weight of one in a million does not vanish in fp16.
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device).scatter_(
        1, tokens.view(rows, 1, heads, channels), 64.0
    )


def check_mask(case: Case) -> None:
    inputs = probe_inputs(case)
    results = case.candidate(inputs, by_token=True)  # in fp16, these values overflow the gradient of a bias
    faint = _FAINT if case.problem.pattern.weights_can_underflow else 0.0
    parts = (case.oracle(inputs, rows) for rows in case.parts)
    seen = [{name: (x != 0, x.abs() >= faint) for name, x in part.items()} for part in parts]
    for name, marked in ((OUTPUT, inputs.v), (DV, inputs.output_gradient)):
        if name not in results:
            continue
        truth, must_show = (torch.cat([part[name][which] for part in seen]) for which in (0, 1))
        differs = ((results[name] != 0) != truth) & (must_show | ~truth)
        if not differs.any():
            continue
        row, token, head, channel = differs.nonzero()[0].tolist()
        other = int(marked[row, :, head * marked.shape[2] // differs.shape[2], channel].argmax())
        query, key = (token, other) if name == OUTPUT else (other, token)
        fault = "misses" if truth[row, token, head, channel] else "wrongly sees"
        raise WrongError(f"{name} shows another mask: in row {row}, query {query} {fault} key {key}")
