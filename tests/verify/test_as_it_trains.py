"""Faults that show only in the way that a training uses a call: under `use`, under `exec`'s router and in `run`."""

import os
import weakref
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnbench
from attnbench.attention import Attention, Lengths, Pattern
from attnbench.attention.backend import Backend, Limits
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check import Case, WrongError, check_case
from attnbench.attention.intercept.router import Router
from attnbench.attention.registry import get_backend
from attnbench.verify import as_it_trains

SEEDS = int(os.environ.get("SEEDS", "1"))


def formula(q, k, v):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, q, k, v):
        ctx.save_for_backward(q.clone(), k.clone(), v.clone())
        ctx.fault, ctx.passes = fault, 0
        if fault == "offset":
            k = k.as_strided(k.shape, k.stride(), 0)
        out = formula(q, k, v).contiguous()
        if fault == "third row":
            out[2:] = 0
        if (fault == "remainder" and q.shape[1] % 16 == 5) or (fault == "long" and q.shape[1] > 32):
            out[:, -1] = 0
        if fault == "in place":
            v.data.neg_()
        if fault == "draws":
            torch.rand(())
        if fault == "seeds":
            torch.manual_seed(7)
        return out

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fault == "gradient's layout" and 0 not in gradient.stride():
            gradient = gradient.as_strided((gradient.numel(),), (1,)).view(gradient.shape)
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            found = torch.autograd.grad(formula(*leaves), leaves, gradient)
        ctx.passes += 1
        is_lost = ctx.fault == "frozen" and not ctx.needs_input_grad[1]
        factor = 0 if is_lost else ctx.passes if ctx.fault == "second pass" else 1
        if ctx.fault == "spoils the gradient":
            gradient.data.neg_()
        return None, *(factor * x for x in found)


class Faulty(Backend):
    name, limits = "faulty", Limits({"cpu": {"causal"}})

    def __init__(self, fault):
        self.fault = fault

    def call(self, q, k, v, plan):
        return Kernel.apply(self.fault, q, k, v)


def step(attend, way):
    """Each way is named after the fault that it shows."""
    rows, length = 3 if way == "third row" else 2, {"remainder": 21, "long": 48}.get(way, 32)
    fused = torch.randn(rows, length, 3, 2, 8, requires_grad=True)
    q, k, v = fused.unbind(2) if way == "offset" else (x.clone() for x in fused.unbind(2))
    output = attend(q.detach() if way == "frozen" else q, k, v)
    gradient = torch.randn(rows, 2, length, 8).transpose(1, 2)
    for _ in range(2 if way == "second pass" else 1):
        output.backward(gradient if way == "gradient's layout" else gradient.contiguous(), retain_graph=True)


def trained_with(backend, ways, monkeypatch):
    """Return how many updates were made."""
    monkeypatch.setattr("attnbench.verify.use.get_backend", lambda name: backend)
    module, weight = Attention(Pattern(causal=True)), torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], 1)
    attnbench.use(module, "any")
    with suppress(WrongError):
        for way in ways:
            step(module, way)
            weight.grad = -torch.ones(())
            optimizer.step()
    return int(weight)


WAYS = ["offset", "third row", "remainder", "long", "gradient's layout", "frozen", "second pass"]
ALWAYS = ["in place", "draws", "seeds", "spoils the gradient"]


@pytest.mark.parametrize("fault", WAYS)
def test_a_fault_stops_the_training_before_the_first_update_that_it_would_spoil(fault, monkeypatch):
    assert trained_with(Faulty(fault), [None, None, fault, None], monkeypatch) == 2


@pytest.mark.parametrize("fault", ALWAYS)
def test_a_side_effect_stops_the_training_at_once(fault, monkeypatch):
    assert trained_with(Faulty(fault), [None], monkeypatch) == 0


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", [None, "sdpa", "sdpa_flash", "sdpa_math", "naive"])
def test_an_honest_backend_trains_in_every_way(name, seed, monkeypatch):
    def seeded(*given):
        return Case(*given, generator=torch.Generator().manual_seed(seed))

    monkeypatch.setattr(as_it_trains, "Case", seeded)
    assert trained_with(get_backend(name) if name else Faulty(None), [None, *WAYS], monkeypatch) == 1 + len(WAYS)


@pytest.mark.parametrize("fault", WAYS + ALWAYS)
def test_a_recorded_call_is_checked_as_it_was_used(fault):
    def checked(way):
        with (router := Router(Faulty(fault))).recording() as calls:
            step(lambda *qkv: router.attend(*qkv, Pattern(causal=True)), way)
        (call,) = calls
        return check_case(Case(router.backend, call.problem, call.lengths, call.strides), use=call.use)

    with pytest.raises(WrongError):
        checked(fault)
    assert fault in ALWAYS or checked(None) < 1


def test_checks_become_rare_however_many_lengths_come(monkeypatch):
    checked = []
    monkeypatch.setattr(as_it_trains, "_check", lambda backend, call, is_first: checked.append(call.lengths))
    attnbench.use(module := Attention(Pattern(causal=True)), "sdpa")
    for length in torch.randint(16, 216, (1000,), generator=torch.Generator().manual_seed(0)).tolist():
        module(*torch.randn(3, 2, length, 1, 4))
    assert 16 <= len(checked) < 32
    assert [len(lengths.rows) for lengths in checked] == [2] + [1] * (len(checked) - 1)


def test_gradients_are_checked_although_an_evaluation_comes_first(monkeypatch):
    """Compiled code that trains later finds that call's plan, and is not watched."""
    monkeypatch.setattr("attnbench.verify.use.get_backend", lambda name: Faulty("spoils the gradient"))
    attnbench.use(module := Attention(Pattern(causal=True)), "any")
    with torch.no_grad(), pytest.raises(WrongError, match="gradient"):
        module(*torch.randn(3, 2, 32, 2, 8))


@pytest.mark.parametrize(("fault", "second_length"), [("long", 48), ("remainder", 24)])
def test_compiled_code_is_checked_for_each_graph_and_a_dynamic_one_on_all_remainders(fault, second_length):
    router = as_it_trains.CheckingRouter(Faulty(fault))
    router.plan_while_tracing()
    attend = torch.compile(lambda *qkv: router.attend(*qkv, Pattern(causal=True)), backend="eager")

    def step(length):
        attend(*torch.randn(3, 2, length, 2, 8))
        router.check()

    step(32)
    with pytest.raises(WrongError):
        step(second_length)


def with_a_schedule(router, number, steps, lengths=None):
    for value in (0.2 + step / 1000 for step in range(steps)):
        router.begin(lengths)
        q = torch.randn(2, 16, 2, 8, requires_grad=True)
        router.attend(q, q, q, Pattern(causal=True, **{number: value}), documents=router.documents).sum().backward()


@pytest.mark.parametrize("lengths", [None, Lengths.packed([[6, 10], [16]], 16)], ids=["rows", "documents"])
@pytest.mark.parametrize("number", ["scale", "dropout", "softcap"])
def test_a_schedule_costs_ever_fewer_checks_and_keeps_no_plans(number, lengths, monkeypatch):
    checked, plans, backend = set(), [], Naive()
    monkeypatch.setattr(as_it_trains, "_check", lambda _, call, is_first: checked.add(call.problem.pattern))
    backend.plan = lambda *what: plans.append(weakref.ref(plan := Naive().plan(*what))) or plan
    with_a_schedule(router := as_it_trains.CheckingRouter(backend), number, 200, lengths)
    assert sorted(round(1000 * getattr(x, number)) - 199 for x in checked) == [1, 2, 3, 4, 8, 16, 32, 64, 128]
    assert sum(plan() is not None for plan in plans) <= 12
    assert len(plans) <= 5 * 200
    assert len(router.calls_planned()) <= 2


def test_a_backend_that_keeps_its_first_scale_is_caught():
    class KeepsItsScale(Naive):
        scale = None

        def call(self, q, k, v, plan):
            self.scale = self.scale or plan.scale
            return super().call(q, k, v, replace(plan, scale=self.scale))

    router = as_it_trains.CheckingRouter(KeepsItsScale())
    with_a_schedule(router, "scale", 1)
    with pytest.raises(WrongError):
        with_a_schedule(router, "scale", 4)


def test_each_layers_own_scale_is_planned_no_more_after_two_steps():
    plans, backend, q = [], Naive(), torch.randn(2, 16, 2, 8)
    backend.plan = lambda *what: plans.append(what) or Naive().plan(*what)
    router = Router(backend)
    for _ in range(3):
        plans.clear()
        for layer in range(1, 25):
            router.attend(q, q, q, Pattern(scale=1 / layer))
    assert not plans
