"""Weights that are no longer finite end a row, whatever its loss says."""

import pytest
import torch
from torch import nn

from attnbench.attention.check.case import RuinedWeightsError
from attnbench.processes.worker import failure_of
from attnbench.timing.finite_weights import require_finite_weights


def trained(*values):
    weights = [nn.Parameter(torch.tensor([1.0, value])) for value in values]
    optimizer = torch.optim.Adam([*weights, nn.Parameter(torch.full((2,), torch.nan))])  # the last is never used
    for weight in weights:
        weight.grad = torch.ones(2)
    optimizer.step()
    return [optimizer]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_they_are_counted_and_the_row_is_wrong(value):
    with pytest.raises(RuinedWeightsError, match="1 of the 2 trained weight tensors") as raised:
        require_finite_weights(trained(0.0, value))
    failure = failure_of(raised.value)
    assert (failure.status, failure.ruined_weights) == ("wrong", True)


def test_an_unused_weight_and_a_forbidden_transition_do_not_count():
    with pytest.raises(RuinedWeightsError, match="1 of the 3"):
        require_finite_weights(trained(0.0, -torch.inf, torch.nan))
