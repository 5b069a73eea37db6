"""The comparison of a row with `as_is`, on a training that runs in this process."""

import sys

import pytest
import torch

from attnbench.changes.adam import _MODULE, _as_written
from attnbench.changes.model import MODEL
from attnbench.loop.ranks import Ranks
from attnbench.script.against_as_is.rows import AgainstAsIs
from attnbench.script.habits import habits_of
from tests.script.helpers import SCRIPTS, changes_of

CPU = torch.device("cpu")
TRACED, BF16 = {"compile": {"mode": "aot_eager"}}, {"precision": "bf16-mixed"}
FUSED = {"train": {"fused_optimizer": True}}

pytestmark = pytest.mark.usefixtures("no_model_is_left")


def verdict_on(settings, loss_of, optimizer):
    """`loss_of` makes the forward pass of a step, by its number. It can yield a loss for each backward pass."""
    numbers, check, losses = iter(range(1000)), None, [torch.zeros(())]

    def step():
        losses.pop().detach().item()  # a script logs the last step's loss after its update
        made = loss_of(next(numbers))
        for loss in [made] if isinstance(made, torch.Tensor) else made:
            if check:
                check.before_backward(loss)
            loss.backward()
        losses.append(loss)
        optimizer.step()
        optimizer.zero_grad()

    with MODEL.finding():
        step()
    habits = habits_of([optimizer], "eager", CPU)
    (row := changes_of(settings, habits)).begin_turn()
    step()
    row.end_turn()
    check = AgainstAsIs(habits, CPU, Ranks())
    steps = check.verdicts([row], has_steps_to_spare=True)
    try:
        while True:
            next(steps)
            step()
    except StopIteration as stop:
        return stop.value[row], check.tape


def verdict_on_the_script(monkeypatch, settings, *flags):
    monkeypatch.setattr(sys, "argv", ["fp32.py", "--folds=0", *flags])
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.delitem(sys.modules, "fp32", raising=False)
    script = __import__("fp32")
    model = script.Model()

    def loss_of(step):
        script.GAINS[0] = 1 + step / 10
        ids, targets = script.batch(step)
        logits = model(ids)[0]
        if "--own_loss" in flags:
            return script.OwnLoss.apply(logits)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    return verdict_on(settings, loss_of, torch.optim.AdamW(model.parameters(), lr=1e-4))


@pytest.mark.parametrize("settings", [TRACED, BF16, TRACED | BF16 | FUSED], ids=["compiled", "bf16", "all"])
@pytest.mark.parametrize("flag", ["--dropout=0.3", "--own_loss"])
def test_a_sound_model_passes(settings, flag, monkeypatch):
    verdict, tape = verdict_on_the_script(monkeypatch, settings, flag)
    assert not verdict.failure, verdict.failure()
    assert verdict.share < 0.3
    assert tape.is_whole == (flag != "--own_loss")


@pytest.mark.parametrize(
    ("flags", "settings", "reason"),
    [
        ("--fault=branch", TRACED, "It begins in blocks.0.mlp (Mlp)"),
        ("--fault=branch --dropout=0.3 --own_loss", TRACED, "It begins in blocks.0.mlp (Mlp)"),
        ("--fault=branch", {"compile": {"mode": "aot_eager", "scope": "block"}}, "It begins in blocks.0.mlp (Mlp)"),
        ("--fault=state", TRACED, "the value of blocks.0.mlp.mean differs"),
        ("--fault=frozen", TRACED, "differs from that of as_is"),
        ("--fault=frozen --dropout=0.3", TRACED, "differs from that of as_is"),
        ("--fault=cancel", BF16, "It begins in blocks.0.mlp (Mlp)"),
        ("--fault=offset", BF16, "differs from that of as_is"),  # only the script's own loss shows it
    ],
)
def test_a_model_that_a_change_makes_another_is_wrong(flags, settings, reason, monkeypatch):
    failure = verdict_on_the_script(monkeypatch, settings, *flags.split())[0].failure()
    assert failure.status == "wrong"
    assert reason in failure.reason


def test_sums_that_cancel_are_no_fault_in_the_scripts_own_precision(monkeypatch):
    assert not verdict_on_the_script(monkeypatch, TRACED, "--fault=cancel")[0].failure


def test_a_step_that_cannot_be_repeated_passes_no_change(monkeypatch):
    failure = verdict_on_the_script(monkeypatch, BF16, "--fault=own_generator")[0].failure()
    assert (failure.status, "two passes of as_is from one state differ" in failure.reason) == ("unsupported", True)


def test_a_model_whose_choices_turn_on_rounding_is_not_called_wrong():
    torch.manual_seed(0)
    scores = torch.nn.Linear(64, 256)

    def loss_of(step):
        logits = scores(torch.randn(16, 64))
        return logits.gather(1, logits.argsort(1)[:, 128:130]).sum()

    failure = verdict_on(BF16, loss_of, torch.optim.SGD(scores.parameters(), lr=1e-4))[0].failure()
    assert (failure.status, "changes one of the model's choices" in failure.reason) == ("unsupported", True)


@pytest.mark.parametrize(("cancelling_steps", "is_wrong"), [({2}, False), ({2, 3}, False), (range(9), True)])
def test_a_small_weights_gradient_that_is_near_zero_in_one_batch_is_no_fault(cancelling_steps, is_wrong):
    torch.manual_seed(0)
    critic = torch.nn.Linear(256, 1)
    critic.bias.data.fill_(1.003)  # 1 in bf16

    def loss_of(step):
        states, errors = torch.randn(64, 256), torch.randn(64, 1) / 10
        errors = errors - errors.mean() + (0 if step in cancelling_steps else 0.02)
        returns = states @ critic.weight.detach().T + 1.003 + errors
        returns = torch.tensor(returns.tolist())  # data, and nothing that a repeated pass computes again
        return (critic(states) - returns).square().mean()

    verdict, _ = verdict_on(BF16, loss_of, torch.optim.SGD(critic.parameters(), lr=1e-6))
    assert bool(verdict.failure) == is_wrong
    assert not is_wrong or "the gradient of bias differs" in verdict.failure().reason


def test_the_line_to_compile_by_hand_names_the_parts_of_a_model_that_is_not_called_as_a_whole():
    class Agent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = torch.nn.ModuleDict({name: torch.nn.Linear(4, 1) for name in ("actor", "critic")})

        def forward(self, x):
            return sum(head(x) for head in self.heads.values())

    def line_for(call):
        with MODEL.finding():
            call(torch.randn(4))
        habits = habits_of([], "eager", CPU)
        return changes_of({"compile": {"mode": "inductor"}}, habits).by_name["compile"].by_hand(habits)

    agent, others = Agent(), [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
    assert line_for(agent) == "model.compile()"
    assert line_for(agent.forward).endswith("part.compile()  # the script calls Agent.heads.actor, Agent.heads.critic")
    assert list(MODEL.weights())[-1] == "Agent.heads.critic.bias"
    assert line_for(lambda x: others[1](others[0](x))).endswith("# the script calls Linear[0], Linear[1]")


@pytest.mark.parametrize("chunks", [2, 8])
def test_a_loss_in_chunks_hides_no_fault_of_the_model_before_it(chunks):
    class Body(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() * (1.05 if torch.compiler.is_compiling() else 1)

    both = torch.nn.ModuleList([body := Body(8, 8), head := torch.nn.Linear(8, 1)])

    def losses_of(step):
        hidden = body(torch.randn(16, 8))
        parts = [part.detach().requires_grad_() for part in hidden.chunk(chunks)]
        for part in parts:
            yield head(part).square().mean()
        yield (hidden * torch.cat([part.grad for part in parts])).sum()

    assert verdict_on(TRACED, losses_of, torch.optim.SGD(both.parameters(), lr=1e-3))[0].failure().status == "wrong"


def test_a_wrong_update_is_wrong(monkeypatch):
    fused = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *given, **named: fused(*given, **named | {"weight_decay": 9.0}))
    assert "its update of a weight is off" in verdict_on_the_script(monkeypatch, FUSED)[0].failure().reason
    assert _MODULE.adam is _as_written


def test_the_loss_is_followed_through_several_modules_and_the_training_goes_on_as_before():
    def training():
        torch.manual_seed(0)
        encoder = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))
        both = torch.nn.ModuleList([encoder, head := torch.nn.Linear(8, 1)])

        def loss_of(step):
            total = torch.zeros(2)
            total[0] += head(encoder(torch.randn(16, 8)).tanh()).square().mean()
            return total.sum()

        return both, loss_of, torch.optim.SGD(both.parameters(), lr=0.1)

    compared, *steps = training()
    verdict, tape = verdict_on(TRACED, *steps)
    assert (verdict.failure, verdict.share is None, tape.is_whole, len(tape.weights)) == (None, False, True, 6)
    draw, (alone, loss_of, optimizer) = torch.rand(()), training()
    for step in range(4):
        loss_of(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close((compared.state_dict(), draw), (alone.state_dict(), torch.rand(())))
