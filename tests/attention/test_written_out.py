"""Attention that is written out becomes one call, and its outputs, gradients and weights stay the plain code's."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attnbench.attention import intercept
from attnbench.attention.backends.naive import Naive
from attnbench.attention.intercept.dispatch import redirect_to
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out import places
from attnbench.attention.intercept.written_out.in_graphs import left_in_graphs
from attnbench.attention.intercept.written_out.places import swap_at
from attnbench.attention.registry import get_backend
from attnbench.loop.compile import allow_warm_starts
from attnbench.profiling.trace import traced
from attnbench.verify.noise import same_draws, without_dropout
from attnbench.workloads.written_out import Search
from tests.attention import written_out_forms as forms
from tests.attention.written_out_forms import FORMS, Given


class Noting(Naive):
    def __init__(self):
        self.problems = []

    def plan(self, problem, lengths):
        self.problems.append(problem)
        return super().plan(problem, lengths)


@contextmanager
def swapped(backend=None):
    redirect_to(router := Router(backend or Noting()), "test")
    router.plan_while_tracing()
    try:
        yield router.backend
    finally:
        redirect_to(None)


def inputs(tokens=forms.TOKENS, dtype=torch.float64):
    return [
        torch.randn(forms.ROWS, forms.HEADS, tokens, forms.CHANNELS, dtype=dtype, requires_grad=True) for _ in "qkv"
    ]


def searched(form, *arguments):
    intercept.install()
    with (search := Search()):
        form(*arguments)
    swap_at(search.places())
    return search


def results(form, qkv, given):
    output, leaves = form(*qkv, given), [*qkv, *given.trained]
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [output, *torch.autograd.grad(output, leaves, gradient, allow_unused=True, materialize_grads=True)]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_fused(form):
    qkv, given = inputs(), Given()
    expected, weights = results(form, qkv, given), given.weights
    search = searched(form, *qkv, given)
    with swapped() as backend:
        found = results(form, qkv, given)
    assert backend.problems, search.reasons()
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    if weights is not None:
        assert given.weights.value is None
        torch.testing.assert_close(given.weights + 0, weights)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_mask_that_stops_being_causal_gets_its_own_result(checkpointed, device):
    def plain(q, k, v, seen):
        return (q @ k.mT).masked_fill(seen == 0, -torch.inf).softmax(-1) @ v

    form = partial(checkpoint, plain, use_reentrant=False) if checkpointed else plain
    qkv = [x.detach().to(device).requires_grad_() for x in inputs()]
    masks = [torch.ones(forms.TOKENS, forms.TOKENS, device=device).tril(ahead) for ahead in (0, 1, 0)]

    def outcomes():
        outputs = [form(*qkv, seen) for seen in masks]
        return [(output, torch.autograd.grad(output.square().sum(), qkv)) for output in outputs]

    expected = outcomes()
    assert [place.is_causal for place in searched(plain, *qkv, masks[0]).places() if place.begins] == [True]
    with swapped() as backend:
        torch.testing.assert_close(outcomes(), expected, rtol=1e-9, atol=1e-9)
    assert {(x.pattern.causal, x.pattern.masked) for x in backend.problems} == {(True, False), (False, True)}


@pytest.mark.slow
def test_compiled_a_mask_that_stops_being_causal_is_an_error():
    def form(q, k, v, seen):
        return (q @ k.mT).masked_fill(seen == 0, -torch.inf).softmax(-1) @ v

    qkv, function = inputs(), torch.compile(form, backend="aot_eager", fullgraph=True)
    causal, wider = (torch.ones(forms.TOKENS, forms.TOKENS).tril(ahead) for ahead in (0, 1))
    expected = form(*qkv, causal)
    searched(form, *qkv, causal)
    with swapped():
        torch.testing.assert_close(function(*qkv, causal), expected)
        with pytest.raises(RuntimeError, match="was causal in the first steps"):
            function(*qkv, wider)


@pytest.mark.slow
def test_the_compilers_cache_holds_a_fused_graph_and_tells_a_causal_place_from_another(tmp_path, monkeypatch):
    def form(q, k, v, seen):
        return (q @ k.mT).masked_fill(seen == 0, -torch.inf).softmax(-1) @ v

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    qkv, hits = [x.detach() for x in inputs(dtype=torch.float32)], []
    causal, wider = (torch.ones(forms.TOKENS, forms.TOKENS).tril(ahead) for ahead in (0, 1))
    with (
        torch._inductor.config.patch(unsafe_marked_cacheable_functions={}),
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=False),
    ):
        allow_warm_starts()
        for seen in (causal, causal, wider):
            expected = form(*qkv, seen)
            searched(form, *qkv, seen)
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            with swapped(get_backend("sdpa")):
                torch.testing.assert_close(torch.compile(form, fullgraph=True)(*qkv, seen), expected)
            hits.append(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_the_models_own_lines(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return (q @ k.mT).softmax(-1) @ v

    model, qkv = Model(), tuple(inputs())
    searched(model, *qkv)
    with swapped() as backend:
        torch.export.export(model, qkv, strict=strict)
        assert not backend.problems
        torch.compile(model, backend="eager", fullgraph=True)(*qkv)
        assert backend.problems


def test_a_search_follows_little_of_a_long_sampling_and_all_that_comes_after_it(monkeypatch):
    monkeypatch.setattr("attnbench.workloads.written_out._PRODUCTS_OF_A_FROZEN_MODEL", 5)
    qkv, given = inputs(), Given()

    def step():
        with torch.no_grad():
            for _ in range(20):
                forms.scale_then_fill(*qkv, given)
        with torch.no_grad():
            forms.soft_cap(*qkv, given)

    assert [site.fused for site in searched(step)._sites.values() if site.fused] == [5, 1]


@pytest.mark.parametrize(("fewest_scores", "fused"), [(0, 12), (10**6, 6)])
def test_a_long_sampling_keeps_its_own_lines_where_the_scores_are_few(fewest_scores, fused, monkeypatch):
    monkeypatch.setattr(places, "_CALLS_OF_A_FROZEN_MODEL", 3)
    monkeypatch.setattr(places, "_WORTH_FUSING", {"cpu": fewest_scores})
    monkeypatch.setattr(places.STATE, "untrained_calls", None)
    qkv, given = inputs(), Given()
    expected = forms.scale_then_fill(*qkv, given)
    searched(forms.scale_then_fill, *qkv, given)
    with swapped(), patch.object(Naive, "call", autospec=True, side_effect=Naive.call) as calls, torch.no_grad():
        for _ in range(2):
            places.note_a_backward_pass()
            for _ in range(6):
                torch.testing.assert_close(forms.scale_then_fill(*qkv, given), expected)
    assert calls.call_count == fused


@pytest.mark.parametrize(("rate", "is_fused"), [(0.0, True), (0.5, False)])
def test_two_products_of_the_same_weights_get_the_same_dropout(rate, is_fused):
    def form(q, k, v):
        weights = torch.dropout((q @ k.mT).softmax(-1), rate, train=True)
        return weights @ v, weights @ (2 * v)

    qkv = inputs()
    search = searched(form, *qkv)
    with swapped() as backend:
        once, twice = form(*qkv)
    torch.testing.assert_close(2 * once, twice)
    assert (bool(backend.problems), "two products" in str(search.reasons())) == (is_fused, not is_fused)


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_a_search_keeps_no_copy_of_each_layers_weights(rate):
    def rise_bytes(search):
        x = torch.randn(2, 4, 128, 4, requires_grad=True)
        next(steps := traced(torch.device("cpu"), 1))
        with search:
            for _ in range(12):
                x = x + torch.dropout((x @ x.mT).softmax(-1), rate, train=True) @ x
            x.sum().backward()
        next(steps)
        with pytest.raises(StopIteration) as end:
            next(steps)
        return end.value.value.rise_bytes

    one_layers_weights = 2 * 4 * 128 * 128 * 4
    assert rise_bytes(search := Search()) < rise_bytes(nullcontext()) + one_layers_weights
    assert search.places()


def test_a_list_as_an_index_picks_rows_of_the_weights():
    qkv, given = inputs(), Given()
    expected = results(forms.fill_in_place_then_scale, qkv, given) and given.weights[[1, 0]]
    searched(forms.fill_in_place_then_scale, *qkv, given)
    with swapped():
        forms.fill_in_place_then_scale(*qkv, given)
    torch.testing.assert_close(given.weights[[1, 0]] + 0, expected)


def softmaxes_in(graphs):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def note(graph, _):
        graphs.append(sum("_softmax." in str(node.target) for node in graph.graph.nodes))
        return graph

    return aot_autograd(
        fw_compiler=note, bw_compiler=lambda graph, _: graph, partition_fn=min_cut_rematerialization_partition
    )


IN_CI = (forms.scale_then_fill, forms.queries_that_see_nothing)
FORMS_TO_COMPILE = [x if x in IN_CI else pytest.param(x, marks=pytest.mark.extended) for x in FORMS]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS_TO_COMPILE)
def test_each_form_compiles_as_one_graph_without_its_own_scores(form):
    qkv, given, graphs = inputs(), Given(), []
    expected, stores_weights = results(form, qkv, given), given.weights is not None
    searched(form, *qkv, given)
    with swapped() as backend:
        found = results(torch.compile(form, backend=softmaxes_in(graphs), fullgraph=True), qkv, given)
    assert (bool(backend.problems), graphs) == (True, [1 + stores_weights])  # the one is the backend's
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 cannot compile SDPA's backward in float64 on CPU")
@pytest.mark.parametrize("form", FORMS)
def test_inductor_compiles_each_form(form):
    qkv, given = inputs(), Given()
    expected = results(form, qkv, given)
    searched(form, *qkv, given)
    with swapped(get_backend("naive" if form is forms.soft_cap else "sdpa")):
        found = results(torch.compile(form, fullgraph=True), qkv, given)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_a_dynamic_graph_may_ask_for_a_size_twice():
    """Dynamo then keeps one node for both, after the chain has been read."""
    form, qkv, given = forms.viewed_by_its_own_sizes, inputs(), Given()
    expected = results(form, qkv, given)
    searched(form, *qkv, given)
    for x in qkv:
        torch._dynamo.mark_dynamic(x, 2)
    with swapped(get_backend("sdpa")):
        found = results(torch.compile(form, backend="aot_eager", fullgraph=True), qkv, given)
    assert not left_in_graphs
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_a_pass_without_dropout_is_one_graph_and_leaves_the_first_one_valid():
    def form(q, k, v):
        return torch.dropout((q @ k.mT).softmax(-1), 0.1, train=True) @ v.flatten(-2).unflatten(-1, v.shape[-2:])

    qkv, function = inputs(), torch.compile(form, backend="aot_eager", fullgraph=True)
    searched(form, *qkv)
    redirect_to(router := Router(Naive()), "test")
    router.plan_while_tracing()
    function(*qkv)
    with without_dropout(), same_draws():
        torch.testing.assert_close(function(*qkv), form(*qkv))
    with torch.compiler.set_stance("fail_on_recompile"):
        function(*qkv)
