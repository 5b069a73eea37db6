"""The router: which plan a call gets, and when one is made."""

from dataclasses import replace

import pytest
import torch

from attnbench.attention.backend import attend
from attnbench.attention.backends.naive import Naive
from attnbench.attention.backends.sdpa import BACKENDS as SDPA
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.intercept.router import Router
from attnbench.attention.lengths import Lengths
from attnbench.attention.module import Attention
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Problem

CAUSAL, WINDOW = Pattern(causal=True), Pattern(causal=True, window=3)


class Counting(Naive):
    def __init__(self):
        self.planned = []

    def plan(self, problem, lengths):
        self.planned.append(lengths)
        return super().plan(problem, lengths)


def qkv(rows=2, tokens=8):
    return torch.randn(3, rows, tokens, 2, 8).unbind()


def truth(q, k, v, pattern, lengths=None):
    lengths = lengths or Lengths.fixed(*q.shape[:2])
    return attend(q, k, v, Oracle().plan(Problem(pattern, 2, 2, 8, 8, batching=lengths.batching), lengths))


def learn(router, function):
    with router.recording() as calls:
        function()
    for call in calls:
        router.learn(call)
    return calls


def test_each_pattern_and_shape_is_planned_once():
    router = Router(backend := Counting())
    for pattern, tokens in [(CAUSAL, 8), (WINDOW, 8), (CAUSAL, 5)] * 2:
        tensors = qkv(tokens=tokens)
        torch.testing.assert_close(router.attend(*tensors, pattern), truth(*tensors, pattern))
    assert [lengths.width for lengths in backend.planned] == [8, 8, 5]


def test_each_batch_gets_the_plan_of_its_own_documents_once_for_all_layers():
    router, tensors = Router(backend := Counting()), qkv()
    batches = [Lengths.packed(rows, 8) for rows in ([[3, 5], [8]], [[8], [1, 7]], [[3, 5], [8]])]
    for lengths in batches:
        router.begin(lengths)
        for _ in range(2):
            output = router.attend(*tensors, CAUSAL, documents=router.documents)
            torch.testing.assert_close(output, truth(*tensors, CAUSAL, lengths))
    assert backend.planned == batches


def test_documents_of_another_shape_are_an_error():
    router = Router(Naive())
    router.begin(Lengths.packed([[3, 5]], 8))
    with pytest.raises(ValueError, match=r"the batch has \(1, 8, 8\)"):
        router.attend(*qkv(), CAUSAL, documents=router.documents)


def test_a_recording_notes_the_problem_and_the_strides():
    router, (q, k, v) = Router(Naive(), compiled=True), qkv()
    k = k.transpose(1, 2).contiguous().transpose(1, 2)
    (call,) = learn(router, lambda: router.attend(q, k[:, :5, :1], v[:, :5, :1], Pattern()))
    assert call.problem == Problem(Pattern(), 2, 1, 8, 8, cross=True, compiled=True)
    assert (call.lengths, call.strides[1], call.bounds) == (Lengths.fixed(2, 8, 5), k.stride(), "rows")


def test_a_learnt_call_compiles_whole_and_one_plan_serves_all_shapes_where_it_can():
    router = Router(SDPA[0])
    learn(router, lambda: router.attend(*qkv(), CAUSAL))
    function = torch.compile(router.attend, backend="eager", fullgraph=True)
    for tokens in (8, 5, 11):
        tensors = qkv(tokens=tokens)
        torch.testing.assert_close(function(*tensors, CAUSAL), truth(*tensors, CAUSAL))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="planned on the host"):
        function(*qkv(), WINDOW)


def test_a_switch_forgets_the_other_backends_plans():
    router = Router(Naive())
    router.attend(*qkv(), CAUSAL)
    router.switch(second := Counting())
    router.attend(*qkv(), CAUSAL)
    assert len(second.planned) == 1


def test_cu_seqlens_on_the_device_give_the_documents():
    router, tensors = Router(Naive()), qkv(rows=1)
    for bounds in ([0, 3, 8], [0, 6, 8]):
        output = router.attend_between(*tensors, CAUSAL, torch.tensor(bounds, dtype=torch.int32), 8)
        torch.testing.assert_close(output, truth(*tensors, CAUSAL, Lengths.packed([[bounds[1], 8 - bounds[1]]], 8)))


def test_calls_go_through_the_plan_so_a_backend_can_be_a_mix_of_others():
    class Mix(Naive):
        def plan(self, problem, lengths):
            return (local if problem.pattern.window else SDPA[0]).plan(problem, lengths)

        def call(self, q, k, v, plan):
            raise AssertionError("a plan names the backend that serves it")

    local, router, tensors = Counting(), Router(Mix()), qkv()
    for pattern in (CAUSAL, WINDOW):
        torch.testing.assert_close(router.attend(*tensors, pattern), truth(*tensors, pattern))
    assert len(local.planned) == 1


def test_operands_must_be_those_that_the_pattern_announces():
    with pytest.raises(ValueError, match=r"announces the tensors \[\], and the call brings \['mask'\]"):
        Router(Naive()).attend(*qkv(), CAUSAL, mask=torch.ones(1, 1, 8, 8, dtype=torch.bool))


def test_a_buffer_of_cu_seqlens_that_is_filled_again_gives_the_new_documents(device):
    router, tensors = Router(Naive()), [x.to(device) for x in qkv(rows=1)]
    bounds = torch.tensor([0, 3, 8], dtype=torch.int32, device=device)
    router.attend_between(*tensors, CAUSAL, bounds, 8)
    bounds[1] = 6
    expected = truth(*(x.cpu() for x in tensors), CAUSAL, Lengths.packed([[6, 2]], 8))
    torch.testing.assert_close(router.attend_between(*tensors, CAUSAL, bounds, 8).cpu(), expected)


@pytest.mark.parametrize("backend", ["sdpa", "nested"])
def test_the_attention_module_hides_padded_keys(backend):
    q, (_, k, v) = torch.randn(2, 3, 2, 8), qkv()
    output = Attention(Pattern(), backend)(q, k, v, lengths=replace(Lengths.fixed(2, 3, 8), key_lengths=(8, 5)))
    torch.testing.assert_close(output[1:], Attention(Pattern())(q[1:], k[1:, :5], v[1:, :5]))
