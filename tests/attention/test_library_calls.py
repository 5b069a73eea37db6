"""The stand-ins of varlen and flash-attn calls, and of libraries whose releases differ. No real kernel runs here."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen

from attnbench.attention import Pattern, intercept
from attnbench.attention.backend import Limits, UnavailableError
from attnbench.attention.backends import torch_varlen
from attnbench.attention.backends.varlen import VarlenBackend
from attnbench.attention.compat import torch_sdpa
from attnbench.attention.intercept import flash_calls, natten_calls, varlen_calls
from attnbench.attention.intercept.dispatch import redirect_to
from attnbench.attention.intercept.router import Router
from attnbench.attention.registry import get_backend
from attnbench.script.tokens import TokenCount
from tests.attention.flash_build import flash_attn_interface as plain

BUILD = Path(__file__).with_name("flash_build")
Q, K, V = torch.randn(3, 12, 2, 16)
ROW = (Q[None], K[None], V[None])


def bounds(*places):
    return torch.tensor(places, dtype=torch.int32)


def redirected(backend="sdpa"):
    intercept.install()
    router = Router(get_backend(backend) if isinstance(backend, str) else backend)
    router.plan_while_tracing()
    redirect_to(router)
    return router


def whole(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def expected(places, **options):
    return plain.flash_attn_varlen_func(Q, K, V, places, places, 12, 12, **options)[0]


class TakesBounds(VarlenBackend):
    """Like the flash kernels, it reads cu_seqlens on the device."""

    name, limits = "takes_bounds", Limits({"cpu": {"causal", "packed"}})

    def call(self, q, k, v, plan):
        place = torch.arange(q.shape[1])
        document = (place[:, None] >= plan.cu_seqlens).sum(1)
        mask = (document[:, None] == document) & ((place[:, None] >= place) | (not plan.causal))
        return torch_sdpa(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=plan.scale).transpose(1, 2)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0), (2, 2)])
@pytest.mark.parametrize("places", [(0, 5, 12), (2, 5, 12), (3, 3, 9, 11)])
def test_varlen_attn(places, window):
    redirected()
    inside, given = slice(places[0], places[-1]), bounds(*places)
    output = varlen.varlen_attn(Q, K, V, given, given.clone(), 7, 7, scale=0.4, window_size=window)
    torch.testing.assert_close(output[inside], expected(given, softmax_scale=0.4, window_size=window)[inside])


def test_a_compiled_varlen_call_is_one_graph_for_any_documents():
    redirected(TakesBounds())
    call = whole(lambda own, keys: varlen.varlen_attn(Q, K, V, own, keys, 9, 9, window_size=(-1, 0)))
    for places, stance in ((bounds(0, 5, 12), "default"), (bounds(0, 9, 12), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(call(places, places.clone()), expected(places, causal=True))
    with pytest.raises(RuntimeError, match="other cu_seqlens for the keys"):
        call(bounds(0, 5, 12), bounds(0, 6, 12))


@pytest.mark.parametrize(("keys", "places"), [(12, (0, 6, 12)), (9, (0, 4, 9))])
def test_other_bounds_for_the_keys_are_refused_and_their_queries_are_counted(keys, places):
    arguments = (Q.clone().requires_grad_(), K[:keys], V[:keys], bounds(0, 5, 12), bounds(*places), 7, 6)
    with pytest.raises(UnavailableError, match="other cu_seqlens for the keys"):
        flash_calls.ROUTES["flash_attn_varlen_func"](redirected(), *arguments)
    count = TokenCount()
    count.add(flash_calls.ROUTES["flash_attn_varlen_func"], arguments, {})
    count.end_pass()
    assert (count.real, count.is_right) == (12, True)


def test_a_parameter_that_a_later_torch_adds_is_refused_only_when_it_is_set():
    def later(
        query,
        key,
        value,
        cu_seq_q,
        cu_seq_k,
        max_q,
        max_k,
        *,
        return_aux=None,
        scale=None,
        window_size=(-1, -1),
        sinks=None,
    ): ...

    route, places = varlen_calls.route_for("varlen_attn", later), bounds(0, 5, 12)
    torch.testing.assert_close(route(redirected(), Q, K, V, places, places, 7, 7, sinks=None), expected(places))
    with pytest.raises(UnavailableError, match="varlen_attn with sinks"):
        route(redirected(), Q, K, V, places, places, 7, 7, sinks=torch.ones(2))


@pytest.mark.parametrize(
    ("version", "cudnn", "takes"),
    [
        ("2.13.0", 92000, {"all", "causal"}),
        ("2.14.1", 92400, {"causal"}),
        ("2.15.0", 92400, set()),
        ("2.15.0", 92600, {"all", "causal"}),
    ],
)
def test_an_older_cudnn_gets_no_empty_documents(version, cudnn, takes, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    patterns = {"all": Pattern(), "causal": Pattern(causal=True), "window": Pattern(causal=True, window=4)}
    assert {name for name, x in patterns.items() if torch_varlen._takes_empty_documents(x)} == takes | {"window"}


def test_natten_is_read_in_the_order_of_the_installed_release():
    def older(query, key, value, kernel_size, dilation=1, is_causal=False, rpb=None, scale=None): ...

    route, absent, router = natten_calls.route_for("na1d", older), natten_calls.ROUTES["na1d"], redirected()
    output = route(router, *ROW, 3, 2)
    torch.testing.assert_close(output[:, 4:5], plain.flash_attn_func(Q[None, 4:5], K[None, 2:7:2], V[None, 2:7:2])[0])
    for each in (route, absent):
        with pytest.raises(UnavailableError, match="NATTEN with rpb"):
            each(router, *ROW, 3, rpb=torch.ones(2, 5))
    with pytest.raises(UnavailableError, match="unnamed arguments after its first 4"):
        absent(router, *ROW, 3, 2)


class _GivesAPair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q):
        return q, q


class _GivesOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, both):
        return (q, q) if both else q


def version_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), alibi_slopes=None): ...


def early_version_3(q, k, v, softmax_scale=None, causal=False, s_aux=None):
    return _GivesAPair.apply(q)


def late_version_3(q, k, v, softmax_scale=None, causal=False, return_attn_probs=False):
    return _GivesOne.apply(q, return_attn_probs)


def version_4(q, k, v, qv=None, softmax_scale=None, causal=False, learnable_sink=None, return_lse=False): ...


@pytest.mark.parametrize(
    ("function", "arguments", "is_a_pair"),
    [
        (version_2, (0.0, 0.4, True, (-1, -1), torch.zeros(2)), False),
        (early_version_3, (0.4, True), True),
        (late_version_3, (0.4, True), False),
        (version_4, (None, 0.4, True), True),
    ],
)
def test_each_version_of_flash_attn_is_read_and_answered_in_its_own_form(function, arguments, is_a_pair):
    result = flash_calls.route_for("flash_attn_func", function)(redirected("naive"), *ROW, *arguments)
    assert isinstance(result, tuple) == is_a_pair
    torch.testing.assert_close(result[0] if is_a_pair else result, plain.flash_attn_func(*ROW, 0.4, True)[0])


def test_version_4_has_an_lse_whenever_it_trains():
    route, router = flash_calls.route_for("flash_attn_func", version_4), redirected()
    assert route(router, *ROW)[1] is None
    with pytest.raises(UnavailableError, match="uses the `lse` of flash-attn"):
        route(router, Q[None].requires_grad_(), *ROW[1:])[1].exp()


def test_a_build_of_version_3_without_its_source_is_refused():
    route = flash_calls.route_for("flash_attn_func", eval("lambda q, k, v, softmax_scale=None: q"))
    with pytest.raises(UnavailableError, match="source is missing"):
        route(redirected(), *ROW)


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_with_statistics_that_nobody_reads(compiled):
    redirected()

    def model(request):
        output, extra = flex.flex_attention(*ROW, return_aux=request)
        return output, extra.lse if extra.lse is None else extra.lse.to(output.dtype), extra.max_scores

    for asks in (False, True):
        output, lse, highest = (whole(model) if compiled else model)(flex.AuxRequest(lse=asks))
        torch.testing.assert_close(output, torch_sdpa(*ROW))
        assert (lse is not None, highest) == (asks, None)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["nothing", "a bias", "+=", "mul_"])
def test_a_score_mod_that_changes_nothing_reaches_a_backend_without_any(change, compiled):
    redirected()
    bias = torch.zeros(2).index_fill(0, torch.tensor(1), 1)  # which is zero for the first key

    def model():
        def score_mod(score, b, h, q_idx, kv_idx):
            if change == "+=":
                score += bias[kv_idx]
            if change == "mul_":
                score.mul_(2)
            return score + bias[kv_idx] if change == "a bias" else score

        return flex.flex_attention(*ROW, score_mod)

    if change == "nothing":
        torch.testing.assert_close((whole(model) if compiled else model)(), torch_sdpa(*ROW))
        return
    with pytest.raises(RuntimeError, match="not do a score_mod"):  # the compiler wraps the refusal
        (torch.compile(model, backend="eager") if compiled else model)()


USES = {
    "a method": lambda x: x.unsqueeze(-1),
    "an operator": lambda x: Q - x,
    "a comparison": lambda x: x == 0,
    "an index": lambda x: x[0],
    "a function": lambda x: torch.cat([Q, x]),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("use", USES)
def test_an_lse_that_is_used_is_refused(use, compiled):
    redirected()

    def model():
        return USES[use](flex.flex_attention(*ROW, return_aux=flex.AuxRequest(lse=True))[1].lse.float())

    with pytest.raises(UnavailableError, match="uses the `lse` of flex_attention"):
        (torch.compile(model, backend="eager") if compiled else model)()


@pytest.fixture
def build():
    kernels = pytest.importorskip("kernels")
    intercept.install()
    return kernels.get_local_kernel(BUILD)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_build_that_kernels_loads_is_swapped(build, compiled):
    router, places = redirected(TakesBounds()), bounds(0, 5, 12)

    def model():
        output, _ = build.flash_attn_interface.flash_attn_varlen_func(Q, K, V, places, places, 7, 7, causal=True)
        return output

    torch.testing.assert_close((whole(model) if compiled else model)(), expected(places, causal=True))
    assert router.calls_planned()
    with pytest.raises(UnavailableError, match="flash-attn with qv"):
        build.flash_attn_func(*ROW, None, True, Q[None])


def test_a_recorded_call_brings_its_build_along(build, monkeypatch):
    seen = []
    monkeypatch.setattr("attnbench.attention.intercept.dispatch._TARGET.observer", lambda *call: seen.append(call))
    build.flash_attn_func(*ROW)
    ((route, original, *_),) = seen
    for name in (build.__name__, original.__module__):
        monkeypatch.delitem(sys.modules, name)
    pickle.loads(pickle.dumps(route))
    again = sys.modules[original.__module__].flash_attn_func.original
    torch.testing.assert_close(again(*ROW), plain.flash_attn_func(*ROW))
