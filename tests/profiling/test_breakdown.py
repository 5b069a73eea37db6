"""Where a step's time goes, where parts of it are known to be slow."""

import time
from pathlib import Path

import pytest
import torch
from torch import nn

from attnbench.loop import phases
from attnbench.profiling.lines import sampling, seconds_by_line
from attnbench.profiling.modules import module_shares, module_times, parts_of


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.04)
        return gradient


class SlowBackwards(nn.Linear):
    def forward(self, x):
        return Slow.apply(super().forward(x))


class SlowForwards(nn.Linear):
    def forward(self, x):
        time.sleep(0.008)
        return super().forward(x)


def model():
    blocks = [nn.Sequential(SlowForwards(4, 4), SlowBackwards(4, 4)) for _ in range(2)]
    for block in blocks:
        block._modules = dict(zip(("first", "second"), block, strict=True))
    return nn.Sequential(*blocks)


def test_both_passes_count_for_the_part_that_made_them_and_blocks_are_summed():
    net, times = model(), []
    for _ in range(3):
        next(steps := module_times(parts_of({"": net}), torch.device("cpu")))
        loss = Slow.apply(net(torch.randn(2, 4))).sum()
        phases.begin("backward")
        loss.backward()
        phases.begin("optimizer")
        with pytest.raises(StopIteration) as stop:
            next(steps)
        times.append(stop.value.value)
    assert list(module_shares(times))[:3] == ["*.second", "the loss", "*.first"]


def test_a_part_that_the_model_compiles_stays_one_graph():
    net = model()
    net[0].compile(backend="eager", fullgraph=True)
    net[0].first.__class__ = net[0].second.__class__ = nn.Linear
    steps = module_times(parts_of({"": net}), torch.device("cpu"))
    next(steps)
    net(torch.randn(2, 4))
    with pytest.raises(StopIteration) as stop:
        next(steps)
    assert "*.first" in stop.value.value


def test_the_users_line_is_named_and_the_models_time_is_not():
    net = model()
    with sampling() as samples:
        for _ in range(3):
            time.sleep(0.05)
            net(torch.randn(2, 4))
    seconds = seconds_by_line(samples)["outside the model"]
    ((line, time_there),) = seconds.most_common(1)
    assert "time.sleep(0.05)" in Path(__file__).read_text().splitlines()[int(line.split(":")[1]) - 1]
    assert time_there > 0.8 * seconds.total()
