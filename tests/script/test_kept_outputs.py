"""A replay of a CUDA graph overwrites the outputs of the one before it, which the script may still hold."""

import pytest
import torch
from torch import nn

from attnbench.changes.model import MODEL
from attnbench.loop import compile as compiling
from attnbench.script.habits import habits_of
from tests.script.helpers import changes_of


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        y = self.layer(x)
        return y, y.float().square().sum()


def replayed(function, _):
    buffers = []

    def replay(*arguments):
        outputs = [x.detach() for x in function(*arguments)]
        buffers[:] = buffers or outputs
        return tuple(buffer.copy_(x) for buffer, x in zip(buffers, outputs, strict=True))

    return replay


@pytest.mark.usefixtures("no_model_is_left")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
@pytest.mark.parametrize(("precision", "own_bf16"), [("32-true", False), ("bf16-mixed", False), ("bf16-mixed", True)])
def test_the_outputs_of_earlier_steps_keep_their_values(device, precision, own_bf16, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(compiling, "compiled", replayed)
    model, batches, kept = Model().to(device), torch.randn(5, 4, 8, device=device), []

    def step(batch):
        with torch.autocast(device, torch.bfloat16, enabled=own_bf16):
            outputs = model(batch)
        if outputs[1].requires_grad:
            outputs[1].backward()
        model.zero_grad()
        kept.append((outputs, [x.detach().clone() for x in outputs]))

    with MODEL.finding():
        step(batches[0])
    habits = habits_of([], "eager", torch.device(device))
    (row := changes_of({"compile": {"mode": "reduce-overhead"}, "precision": precision}, habits)).begin_turn()
    for batch in batches:
        step(batch)
    row.end_turn()
    assert kept[-1][0][0].dtype == (torch.bfloat16 if own_bf16 else torch.float32)
    torch.testing.assert_close(*zip(*kept, strict=True), rtol=0, atol=0)
