"""FlashAttention 2, 3 and 4, and FlexAttention on 4: their kernels on a GPU, and our code around them anywhere."""

import re
import sys
from base64 import urlsafe_b64encode
from dataclasses import replace
from hashlib import sha256

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from attnbench.attention.backend import Library, Limits, UnavailableError, repeat_kv
from attnbench.attention.backends import flash_attn_4
from attnbench.attention.backends.flash_common import FLASH_FEATURES, FlashWithOurOp, define_op
from attnbench.attention.check.case import Case
from attnbench.attention.check.examples import example
from attnbench.attention.lengths import Lengths
from attnbench.attention.registry import get_backend
from attnbench.profiling.kernels import families
from tests.attention.helpers import check_operator
from tests.attention.test_backends import matrix, refuses
from tests.helpers import CPU, accepting, installed

GPU = torch.device("cuda", 0)
FAMILIES = {"flash_attn_3": "flash-attn 3", "flash_attn_4": "flash-attn 4", "flex_flash": "flash-attn 4"}


def can_pack(problem):
    return not problem.cross and not problem.padded_keys and problem.qk_dim == problem.v_dim


@pytest.mark.parametrize(("name", "label", "device"), [case for case in matrix() if case.values[0] in FAMILIES])
def test_each_pattern_compiles_whole_under_cuda_graphs_and_runs_its_own_kernels(name, label, device):
    problem, lengths = example(label, torch.bfloat16, device)
    if refuses(name, label, problem):
        return
    backend, problem, mode = accepting(name, problem).with_options(), replace(problem, compiled=True), "reduce-overhead"
    backend.under_cuda_graphs = True
    reads_tensors = problem.features & {"padded", "packed", "padded_keys", "neighborhood", "alibi", "mask"}
    if name == "flex_flash" and torch.__version__ < "2.13" and reads_tensors:
        with pytest.raises(UnavailableError, match=r"before torch 2\.13"):
            backend.require(problem)
        backend.under_cuda_graphs, mode = False, "default"
        if "mask" in problem.features:
            return
    backend.require(problem)
    function = None

    def wrap(operator):
        nonlocal function
        function = function or torch.compile(operator, fullgraph=True, mode=mode)
        return lambda *arguments, **operands: (
            torch.compiler.cudagraph_mark_step_begin() or function(*arguments, **operands)
        )

    torch._dynamo.utils.counters.clear()
    check_operator(backend, problem, lengths, wrap=wrap, packed=can_pack(problem))
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        check_operator(backend, problem, lengths, wrap=wrap, packed=can_pack(problem), seed=1)
    names = [event.name for event in trace.events()]
    assert any("GraphLaunch" in x for x in names) == backend.under_cuda_graphs
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert [family.family for family in families(names)] == [FAMILIES[name]], [x for x in names if "lash" in x]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dims", [(32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_head_size_and_dtype_eager_and_compiled(name, dims, dtype):
    label = "grouped window packed" if dtype == torch.bfloat16 else "causal"
    problem, lengths = example(label, dtype, GPU)
    problem = replace(problem, qk_dim=dims[0], v_dim=dims[1])
    if name == "flex_flash" and dims[0] > 128:
        with pytest.raises(UnavailableError, match="at most 128 channels"):
            installed(name, GPU).require(problem)
        return
    if name == "flash_attn_4" and dims == (192, 128) and "gqa" in problem.features:
        with pytest.raises(UnavailableError, match="grouped KV heads only"):
            installed(name, GPU).require(problem)
        problem = replace(problem, kv_heads=problem.heads)
    try:
        for wrap in (None, torch.compile(fullgraph=True)):
            check_operator(accepting(name, problem), problem, lengths, wrap=wrap)
    except RuntimeError as error:
        if "only supports head dimension at most" not in str(error):
            raise
        pytest.skip("this build of the library leaves the head size out")


@pytest.mark.gpu
@pytest.mark.parametrize("label", ["causal", "grouped", "causal padded", "causal packed"])
@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_3", "flash_attn_4"])
def test_one_projection_gets_one_gradient(name, label):
    problem, lengths = example(label, torch.bfloat16, GPU)
    check_operator(accepting(name, problem), problem, lengths, packed=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_3", "flash_attn_4"])
def test_the_option_deterministic_repeats_every_bit(name):
    problem, _ = example("causal", torch.bfloat16, GPU)
    case = Case(accepting(name, problem).with_options(deterministic=True), problem, Lengths.fixed(2, 4096))
    inputs = case.random_inputs()
    torch.testing.assert_close(case.candidate(inputs), case.candidate(inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "capability", "reason"),
    [
        ("flash_attn_3", (8, 0), "compute capability 9.0"),
        ("flash_attn_3", (10, 0), "compute capability 9.0"),
        ("flash_attn_4", (8, 9), "compute capability 9.0 or newer"),
        ("flash_attn_4", (10, 0), None),
        ("flex_flash", (9, 0), None),
        ("flex_flash", (10, 0), "compute capability 9.0"),
    ],
)
def test_refusal_by_card(name, capability, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    reasons = get_backend(name).limits.refuse_here(example("causal", torch.bfloat16, GPU)[0])
    assert reasons == ([f"it needs a card of {reason}"] if reason else [])


def _formula(qkv, given):
    """Kernels in plain PyTorch, for the custom op around the real ones."""
    q, k, v = (x if given.cu_seqlens_q is None else x[None] for x in qkv)
    place = torch.arange(q.shape[1])
    seen = place[None] <= place[:, None]
    if given.cu_seqlens_q is not None:
        assert given.cu_seqlens_q.diff().max() <= given.max_seqlen_q
        document = torch.bucketize(place, given.cu_seqlens_q, right=True)
        seen = seen & (document[None] == document[:, None])
    scores = torch.einsum("bqhd,bkhd->bhqk", q, repeat_kv(k, q.shape[2])) * given.scale
    return q, repeat_kv(k, q.shape[2]), repeat_kv(v, q.shape[2]), scores.masked_fill(~seen, float("-inf"))


def _forward(qkv, given):
    _, _, v, scores = _formula(qkv, given)
    out, lse = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).contiguous(), scores.logsumexp(-1)
    return (out, lse) if given.cu_seqlens_q is None else (out[0].clone(), lse[0].clone())


def _backward(d_out, qkv, out, lse, gradients, given):
    q, k, v, scores = _formula(qkv, given)
    weights, d_out = scores.softmax(-1), d_out.view(q.shape)
    d_weights = torch.einsum("bqhd,bkhd->bhqk", d_out, v)
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True)) * given.scale
    found = [torch.einsum("bhqk,bkhd->bqhd", d_scores, k)]
    found += [torch.einsum("bhqk,bqhd->bkhd", *pair) for pair in ((d_scores, q), (weights, d_out))]
    for place, gradient in zip(gradients, found, strict=True):
        place.copy_(gradient.unflatten(2, (place.shape[-2], -1)).sum(3).view(place.shape))


class OnTheFormula(FlashWithOurOp):
    name, limits = "on_the_formula", Limits({"cpu": FLASH_FEATURES})
    op = staticmethod(define_op(name, _forward, _backward))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("label", ["grouped", "causal padded"])
def test_our_custom_op_traces_whole_with_its_gradients(label, packed):
    wrap = torch.compile(fullgraph=True, backend="aot_eager")
    check_operator(OnTheFormula(), *example(label, torch.float32, CPU), wrap=wrap, packed=packed)


def test_our_custom_op_refuses_a_second_derivative_even_of_a_plain_sum():
    problem, lengths = example("grouped", torch.float32, CPU)
    q, k, v = (torch.randn(1, 8, 2, 4, requires_grad=True) for _ in "qkv")
    output = OnTheFormula().call(q, k, v, OnTheFormula().plan(problem, lengths))
    (gradient,) = torch.autograd.grad(output.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()


def install(site, version, *, loads=True):
    """The files that matter of each version's package, written over what is there, as pip does."""
    name = {2: "flash_attn", 4: "flash_attn_4"}[version]
    files = {"flash_attn/cute/__init__.py": "", "flash_attn/cute/interface.py": f"version = {version}"}
    if version == 2:
        files["flash_attn/__init__.py"] = "" if loads else "raise ImportError('undefined symbol')"
        files["flash_attn/flash_attn_interface.py"] = ""
    digests = {
        path: urlsafe_b64encode(sha256(text.encode()).digest()).decode().rstrip("=") for path, text in files.items()
    }
    files[f"{name}-1.dist-info/METADATA"] = f"Name: {name}\nVersion: 1\n"
    files[f"{name}-1.dist-info/RECORD"] = "".join(f"{path},sha256={digest},\n" for path, digest in digests.items())
    for path, text in files.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


RESTORE = "pip install --force-reinstall --no-deps flash-attn-4"


@pytest.mark.skipif(Library("flash-attn", "flash_attn", "").is_present(), reason="a real one is installed")
@pytest.mark.parametrize(
    ("versions", "loads", "two", "four"),
    [
        ([], True, "missing.*--no-build-isolation$", "missing.*flash-attn-4"),
        ([2], True, "ok", "missing"),
        ([4], True, f"missing.*--no-build-isolation && {RESTORE}", "ok"),
        ([2, 4], True, "ok", "ok"),
        ([4, 2], True, "ok", f"broken.*changed flash-attn-4's files: {RESTORE}"),
        (
            [2, 4],
            False,
            f"broken.*--force-reinstall.* && {RESTORE}",
            f"broken.*pip uninstall -y flash-attn && {RESTORE}",
        ),
    ],
)
def test_each_mix_of_versions_that_share_a_package(versions, loads, two, four, tmp_path, monkeypatch):
    for version in versions:
        install(tmp_path, version, loads=loads)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    expected = {
        "flash_attn": two,
        "flash_attn_4": four,
        "flex_flash": four,
        "flash_attn_3": "missing.*download.pytorch",
    }
    try:
        for name, pattern in expected.items():
            try:
                said = get_backend(name).load() or "ok"
            except UnavailableError as error:
                said = f"{error.status}: {error}"
            assert re.match(pattern, said), (name, said)
    finally:
        flash_attn_4._require_own_files.cache_clear()
        for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
            del sys.modules[name]
