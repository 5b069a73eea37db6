"""Where the steps of a script without a plain optimizer end.

A training is written as letters: f and b for a forward and a backward pass, u for an update, and | for the callback.
"""

import sys
from collections import OrderedDict
from importlib import import_module

import pytest
import torch
from torch.optim import Optimizer

from attnbench.script import by_hand
from attnbench.script.step_ends import StepEnds
from tests.script.helpers import SCRIPTS, rank
from tests.script.scripts.own_updates import Net, train

pytestmark = pytest.mark.filterwarnings("ignore:Using `torch.compile")


@pytest.fixture
def letters(monkeypatch):
    for owner, name in [
        (Optimizer, "__init__"),
        (torch.autograd, "backward"),
        (torch.autograd, "grad"),
        (torch._dynamo.eval_frame, "_is_skip_guard_eval_unsafe_stance"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(import_module("torch.optim.optimizer"), "_global_optimizer_post_hooks", OrderedDict())
    torch.compiler.reset()
    said = []
    ends = StepEnds(lambda _: said.append("under autocast" if torch.is_autocast_enabled("cpu") else "|"))
    yield said
    ends.stop_looking()


@pytest.mark.parametrize("habit", ["none", "autograd_grad", "autocast"])
@pytest.mark.parametrize("update", ["in_place", "through_data", "new_data", "last_layer"])
def test_an_update_by_hand_ends_before_the_next_forward_pass(letters, update, habit):
    train(update, [habit], 6, letters.append)
    assert "".join(letters) == "|".join(["fbfbu"] * 6)


@pytest.mark.parametrize("update", ["in_place", "through_data"])
def test_the_number_of_passes_may_change(letters, update):
    train(update, ["uneven"], 6, letters.append)
    assert "".join(letters) == "|".join(["fbu", "fbfbu", "fbfbfbu"] * 2)


@pytest.mark.parametrize("habit", ["compiled_module", "compiled_function"])
def test_compiled_code_stays_one_graph(letters, habit):
    with torch._dynamo.config.patch(error_on_recompile=True):
        train("through_data", [habit], 4, letters.append)
    assert "".join(letters) == "|".join(["bbu"] * 4)


@pytest.mark.parametrize(("update", "steps_that_read"), [("in_place", 1), ("through_data", 3)])
def test_values_are_soon_left_unread_where_that_waits_for_the_device(letters, monkeypatch, update, steps_that_read):
    read, steps = by_hand._Watched._read_values, set()
    monkeypatch.setattr(by_hand, "_FREE_TO_READ", set())
    monkeypatch.setattr(by_hand._Watched, "_read_values", lambda x: steps.add(letters.count("|")) or read(x))
    train(update, [], 8, letters.append)
    assert "".join(letters) == "|".join(["fbfbu"] * 8)
    assert len(steps) == steps_that_read


def test_an_unused_optimizer_only_delays_the_first_end(letters):
    train("in_place", ["unused_optimizer"], 54, letters.append)
    assert "".join(letters).split("|") == ["fbfbu" * 51, *["fbfbu"] * 3]


def test_an_update_of_one_group_after_another_ends_with_the_last(letters):
    hook = import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(lambda *_: letters.append("s"))
    with hook:
        train("group_by_group", [], 3, letters.append)
    assert "".join(letters) == "fbfbs|sssu" + "fbfbssss|u" * 2


def test_weights_that_move_on_the_way_to_an_optimizers_step_are_not_looked_at(letters, monkeypatch):
    monkeypatch.delattr(by_hand, "_Watched")
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(3):
        for sign in (1, -1):
            net(torch.randn(1, 4, 16)).backward()
            net.out.bias.data += sign
            letters.append("b")
        optimizer.step()
    assert "".join(letters) == "bb|" * 3


def test_an_optimizer_needs_no_call_of_backward(letters):
    net = Net()
    optimizer = torch.optim.SGD([net.out.bias], lr=0.1)
    for _ in range(3):
        (net.out.bias.grad,) = torch.autograd.grad(net(torch.randn(1, 4, 16)), net.out.bias)
        optimizer.step()
    assert letters == ["|"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "through_data",
        *(
            pytest.param(words, marks=pytest.mark.extended)
            for words in ("group_by_group", "in_place autograd_grad autocast", "in_place compiled_function")
        ),
    ],
)
def test_such_a_script_is_ranked_with_all_the_tokens_of_a_step(words):
    results = rank([sys.executable, str(SCRIPTS / "own_updates.py"), *words.split()], "attention=naive")
    assert [(cell.status, cell.reason) for cell in results.cells] == [("ok", None)] * 2
    for cell in results.cells:
        assert {trial.tokens / len(trial.step_ms) for trial in cell.trials} == {2 * 4 * 32}
        assert set(cell.profile.phases_ms) >= {"forward", "backward", "optimizer"}
