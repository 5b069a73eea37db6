"""A script may edit its model long after that was compiled. It must then train what it would without attnbench."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune

from attnbench.changes.model import MODEL
from attnbench.script.habits import habits_of
from tests.script.helpers import changes_of

pytestmark = pytest.mark.usefixtures("no_model_is_left", "dynamos_own_guards")


class Config:
    temperature = 1.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(8, 8), nn.Linear(8, 8), 1.0
        self.first.requires_grad_(False)

    def forward(self, x):
        return x + self.scale * self.second(self.first(x).tanh()) / Config.temperature


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def tripling_everywhere(block):
    return register_module_forward_hook(lambda module, _, output: 3 * output if module is block.second else None)


EDITS = {
    "a forward hook": lambda block: block.second.register_forward_hook(lambda _, inputs, output: 3 * output),
    "a hook on the inputs": lambda block: block.second.register_forward_pre_hook(lambda _, inputs: 3 * inputs[0]),
    "a hook on the gradient": lambda block: block.second.register_full_backward_hook(lambda _, x, y: (-x[0],)),
    "a hook on all modules": tripling_everywhere,
    "thawed weights": lambda block: block.first.requires_grad_(True),
    "a pruned layer": lambda block: prune.l1_unstructured(block.second, "weight", 0.5),
    "tied weights": lambda block: setattr(block.first, "weight", block.second.weight),
    "a class's number": lambda _: setattr(Config, "temperature", 3.0),
    "another number": lambda block: setattr(block, "scale", 3.0),
}


def trained(edit, scope, at_step):
    """Give each step's loss, and the last weights. A hook is taken off again after three steps."""
    torch.manual_seed(0)
    Config.temperature = 1.0
    model, x, losses = Model(), torch.randn(4, 8), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def steps(count):
        for _ in range(count):
            losses.append(model(x))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()

    with contextlib.ExitStack() as row:
        with MODEL.finding():
            steps(1)
        if scope:
            changes = changes_of({"compile": {"mode": "aot_eager", "scope": scope}}, habits_of([], "eager", x.device))
            changes.begin_turn()
            row.callback(changes.end_turn)
        steps(at_step)
        made = edit(model.blocks[1])
        with made if isinstance(made, torch.utils.hooks.RemovableHandle) else contextlib.nullcontext():
            steps(3)
        steps(2)
    return losses, list(model.parameters())


@pytest.mark.filterwarnings("ignore:attnbench")
@pytest.mark.parametrize(("scope", "at_step"), [("model", 4), ("block", 4), ("block", 0)])
@pytest.mark.parametrize("edit", EDITS)
def test_a_compiled_model_follows_the_scripts_edit(edit, scope, at_step):
    plain, unedited = trained(EDITS[edit], None, at_step), trained(lambda _: None, None, at_step)
    assert not torch.allclose(plain[0][-1], unedited[0][-1], rtol=1e-3)
    torch.testing.assert_close(trained(EDITS[edit], scope, at_step), plain)


def test_a_hook_on_all_modules_costs_the_graph_only_while_it_is_set_and_a_warning_says_so():
    def note(block):
        block.register_forward_hook(lambda _, inputs, output: output + torch.compiler.is_compiling())
        return tripling_everywhere(block)

    with pytest.warns(UserWarning, match="the model runs uncompiled while a hook on all modules is set"):
        ours = trained(note, "model", 4)[0]
    plain = trained(note, None, 4)[0]
    assert [torch.allclose(*pair) for pair in zip(ours, plain, strict=True)] == [True] * 8 + [False] * 2
