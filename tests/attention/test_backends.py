"""Every backend on every example that its limits accept. `check_operator` raises where a result is wrong."""

import os
from dataclasses import replace

import pytest
import torch

from attnbench.attention import Lengths, Neighborhood, Pattern
from attnbench.attention.backend import UnavailableError, attend
from attnbench.attention.backends.flex import _with_sinks
from attnbench.attention.catalog import BUILT_IN
from attnbench.attention.check.examples import EXAMPLES, example
from attnbench.attention.layout.bias import bucket_of_distance
from attnbench.attention.pattern import Buckets, any_score_mod
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend
from tests.attention.helpers import check_operator
from tests.helpers import CPU, accepting, installed, usual_dtype

# What a backend's limits let through and its own `refuse` does not, by backend, example and device type.
_NOT_CAUSAL = ("linear", "linear padded", "linear packed")
_FLASH = ("flash_attn", "flash_attn_3", "flash_attn_4")
REFUSED = {
    ("sdpa_flash", "padded", "cuda"): "takes no mask",
    ("sdpa_flash", "causal cross", "cuda"): "is_causal|rules it out",
    **{(name, "causal cross", "cuda"): "aligns its mask to the last query" for name in _FLASH},
    ("fused_bias", "dense bias", "cuda"): "bucket table",
    **{(name, label, "cuda"): "is causal" for name in ("fla", "fused_linear") for label in _NOT_CAUSAL},
    **{("fast_transformers", label, kind): "is causal" for label in _NOT_CAUSAL for kind in ("cpu", "cuda")},
}


_THOROUGH = ("causal window", "dropout", "causal packed", "bias padded", "mask", "neighborhood 3D", "causal linear")
_QUICK = ("causal packed", "bias padded", "causal linear packed")


def refuses(name, label, problem):
    """Whether this is an expected refusal, which is then asserted."""
    backend, reason = installed(name, problem.device), REFUSED.get((name, label, problem.device.type))
    if backend.limits.half_on_cuda and problem.device.type == "cuda" and not problem.half:
        reason = "bf16 or fp16"
    if reason:
        with pytest.raises(UnavailableError, match=reason):
            backend.require(problem)
    return bool(reason)


def matrix(examples=EXAMPLES):
    for name in BUILT_IN:
        limits = get_backend(name).limits
        for label in examples:
            features = example(label, torch.float32, CPU)[0].features
            for kind, supported in limits.supports.items():
                if features <= supported and (limits.only is None or limits.only in features):
                    device = torch.device("cuda", 0) if kind == "cuda" else CPU
                    marks = [pytest.mark.gpu] if kind == "cuda" else []
                    if label not in _QUICK:
                        marks.append(pytest.mark.slow)
                    yield pytest.param(name, label, device, marks=marks, id=f"{name}-{label}-{kind}")


@pytest.mark.parametrize(("name", "label", "device"), list(matrix()))
def test_passes_the_check(name, label, device, record_property):
    problem, lengths = example(label, usual_dtype(device), device)
    if refuses(name, label, problem):
        return
    backend = accepting(name, problem)
    # The oracle is slow on two cores. One example of each kind gets the most seeds.
    many = 20 if device.type == "cuda" else 2
    seeds = int(os.environ.get("SEEDS", many if label in _THOROUGH else 1))
    worst = max(check_operator(backend, problem, lengths, seed=seed) for seed in range(seeds))
    record_property("share", worst)
    assert worst > 0, "no rounding at all: the backend was compared with itself"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "label", "device"), list(matrix(["grouped", "bias padded", "causal linear"])))
@pytest.mark.slow
def test_passes_in_the_other_dtypes(name, label, device, dtype):
    problem, lengths = example(label, dtype, device)
    if not refuses(name, label, problem):
        check_operator(accepting(name, problem), problem, lengths)


@pytest.mark.parametrize(("name", "label", "device"), list(matrix(["causal"])))
@pytest.mark.parametrize("tokens", [1, 1025])
@pytest.mark.slow
def test_awkward_lengths(name, label, device, tokens):
    if name == "sdpa_cudnn" and tokens == 1:
        tokens = 2  # cuDNN takes no single key
    problem, _ = example(label, usual_dtype(device), device)
    check_operator(accepting(name, problem), problem, Lengths.fixed(1, tokens))


_TILES = ("q_tile", "kv_tile", "backward_q_tile", "backward_kv_tile")
_CHANGING = ["causal padded", "causal packed", "causal linear packed"]


# fla reads cu_seqlens back to the host.
@pytest.mark.parametrize(("name", "label", "device"), [case for case in matrix(_CHANGING) if case.values[0] != "fla"])
def test_changing_lengths_compile_at_most_twice_without_a_break(name, label, device):
    problem, lengths = example(label, usual_dtype(device), device)
    backend = accepting(name, replace(problem, compiled=True))
    graphs = []
    function = torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for step in range(8):
        rows = [[20 * step + 9] if "padded" in label else [step + 2] * (3 * step + 2), [150]]
        plan = backend.plan(problem, replace(lengths, rows=tuple(map(tuple, rows)), width=256))
        q, k, v = (plan.order.enter(torch.rand(2, 256, 4, 64, device=device, dtype=problem.dtype)) for _ in range(3))
        for x in (q, k, v) if "padded" in label and len(q) == 1 else ():
            torch._dynamo.maybe_mark_dynamic(x, 1)
        assert function(q, k, v, plan).isfinite().all()
    assert len(graphs) <= 2  # a second one has `max_seqlen` as a symbol


@pytest.mark.parametrize(
    ("name", "causal"),
    [
        ("linear_chunked", False),
        *((name, True) for name in ("linear_chunked", "fast_transformers", "fla", "fused_linear")),
    ],
)
def test_linear_attention_is_finite_at_16k_tokens_in_fp16(name, causal, device):
    problem = Problem(Pattern(score="linear", causal=causal), 4, 4, 64, 64, torch.float16, device)
    plan = accepting(name, problem).plan(problem, Lengths.fixed(1, 16384))
    q, k, v = (torch.rand(1, 16384, 4, 64, device=device).mul(8).half().requires_grad_() for _ in range(3))
    assert k.detach().sum(1).isinf().any(), "these sums should overflow fp16"
    output = attend(q, k, v, plan)
    output.backward(torch.ones_like(output))
    assert all(x.isfinite().all() for x in (output, q.grad, k.grad, v.grad))
    assert output[0, -1].float().mean().item() == pytest.approx(4, rel=0.01)


def _every_other_stretch(b, h, q_idx, kv_idx):
    return (q_idx // 300 - kv_idx // 300) % 2 == 0


_LONG_PATTERNS = {
    "softcap": Pattern(causal=True, softcap=50.0),
    "sinks": Pattern(causal=True, sinks=True),
    "alibi": Pattern(causal=True, alibi=True),
    "prefix": Pattern(prefix=500),
    "chunk": Pattern(causal=True, chunk=1000),
    "mask_mod": Pattern(mask_mod=_every_other_stretch),
    "score_mod": Pattern(causal=True, score_mod=any_score_mod),
}


def _long_problem(kind, tokens):
    if kind in _LONG_PATTERNS:
        return _LONG_PATTERNS[kind], Lengths.fixed(1, tokens)
    if kind == "neighborhood":
        return Pattern(neighborhood=Neighborhood((tokens // 512, 16, 32), (3, 7, 7))), Lengths.fixed(1, tokens)
    if kind == "bias":
        return Pattern(bias=Buckets()), Lengths.fixed(1, tokens)
    pattern = Pattern(causal=True, score="linear" if "linear" in kind else "softmax")
    packed = Lengths.packed([[tokens // 2, 100, tokens // 4]], tokens)
    return pattern, packed if "packed" in kind else Lengths.fixed(1, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "causal") for name in ("sdpa", "sdpa_flash", "sdpa_cudnn", "sdpa_efficient")),
        *((name, "packed") for name in ("flex", *_FLASH, "xformers", "torch_varlen", "nested")),
        *((name, "neighborhood") for name in ("flex", "natten", "natten_cutlass", "natten_hopper")),
        *((name, "linear") for name in ("linear_chunked", "fast_transformers", "fla", "fused_linear")),
        *((name, "linear packed") for name in ("linear_chunked", "fused_linear")),
        *((name, "bias") for name in ("flex", "fused_bias")),
        *(("flex", kind) for kind in _LONG_PATTERNS),
        *((name, kind) for name in ("flash_attn_3", "flash_attn_4") for kind in ("softcap", "sinks", "chunk")),
    ],
)
def test_memory_grows_linearly_with_the_plan_included(name, kind, record_property):
    device, peaks = torch.device("cuda", 0), []
    for tokens in (6144, 65536):
        pattern, lengths = _long_problem(kind, tokens)
        problem = Problem(pattern, 4, 4, 64, 64, torch.bfloat16, device, lengths.batching)
        backend = accepting(name, problem)
        torch.compiler.reset()
        for _ in range(2):  # the first pass pays for workspaces and autotuning
            bucket_of_distance.cache_clear()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            _forward_and_backward(backend, problem, lengths)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    record_property("growth", peaks[1] / peaks[0])
    assert peaks[1] / 65536 <= 1.1 * peaks[0] / 6144


def _forward_and_backward(backend, problem, lengths):
    plan = backend.plan(problem, lengths)
    shape, options = (1, lengths.width, 4, 64), {"device": problem.device, "requires_grad": True}
    q, k, v = (plan.order.enter(torch.rand(shape, dtype=problem.dtype, **options)) for _ in range(3))
    table = torch.randn(32, 4, **options) if problem.pattern.bias else None
    sinks = torch.randn(4, **options) if problem.pattern.sinks else None
    output = attend(q, k, v, plan, bias=table, sinks=sinks)
    output.backward(torch.ones_like(output))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("xformers", "bias"),
        ("xformers", "mask"),
        ("fused_bias", "bias packed"),
        ("fla", "causal linear"),
        ("fused_linear", "causal linear packed"),
        ("natten_hopper", "neighborhood 3D"),
    ],
)
def test_our_wrappers_compile_whole(name, label):
    problem, lengths = example(label, torch.bfloat16, torch.device("cuda", 0))
    wrap = torch.compile(fullgraph=True, mode="reduce-overhead")
    check_operator(accepting(name, problem), problem, lengths, wrap=wrap)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tiles"),
    [
        ("flex", {"kv_tile": (2, 8, 8)}),
        ("natten_cutlass", dict.fromkeys(_TILES, (4, 4, 4))),
        ("natten_hopper", dict(zip(_TILES, [(4, 4, 4), (2, 8, 8), (4, 4, 8), (4, 4, 8)], strict=True))),
    ],
)
def test_chosen_tile_shapes(name, tiles):
    problem, lengths = example("neighborhood 3D", torch.bfloat16, torch.device("cuda", 0))
    backend = accepting(name, problem)
    check_operator(backend.with_options(**tiles), problem, lengths)
    with pytest.raises(UnavailableError, match="tile"):
        backend.with_options(**dict.fromkeys(tiles, (7, 7, 7))).require(problem)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("name", "qk_dim", "v_dim"),
    [
        ("fused_bias", 64, 64),
        ("fused_bias", 128, 128),
        ("fused_bias", 40, 40),
        ("fused_linear", 256, 64),
        ("fused_linear", 100, 24),
    ],
)
def test_our_kernels_on_long_documents(name, qk_dim, v_dim, dtype):
    pattern = Pattern(bias=Buckets()) if name == "fused_bias" else Pattern(score="linear", causal=True)
    problem = Problem(pattern, 3, 3, qk_dim, v_dim, dtype, torch.device("cuda", 0), "packed")
    lengths = Lengths.packed([[1500, 1, 3000], [257, 4096]], 4600)
    check_operator(accepting(name, problem), problem, lengths)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_gives_each_sink_its_share_of_the_softmax():
    """The forward pass alone, which is all that FlexAttention has without a GPU."""
    q, k, v = torch.randn(3, 2, 7, 4, 16).transpose(2, 3)
    sinks = torch.randn(4)
    scores = torch.cat([q @ k.mT / 4, sinks[:, None, None].expand(2, 4, 7, 1)], dim=-1)
    output = _with_sinks(*(x.transpose(1, 2) for x in (q, k, v)), sinks)
    torch.testing.assert_close(output.transpose(1, 2), scores.softmax(-1)[..., :-1] @ v)
