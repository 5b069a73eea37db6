"""Each library through its backend, beside the call that its maintainer would write: forward + backward in bf16.

python benchmarks/direct_calls.py [BACKEND ...] [SHAPE ...] [compiled]

Where documents change from batch to batch, both sides plan them in every step. Each backend compiles in processes of
its own, side by side, and is then timed alone. It needs a GPU.
"""

import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile

from attnbench.attention.backend import UnavailableError, attend_in_order
from attnbench.attention.check.case import Case
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Neighborhood, Pattern
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that this process can still fork
DEVICE = torch.device("cuda", 0)
REPEATS, LAUNCHES = 10, 50
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    rows: int
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    documents: tuple[int, ...] = ()
    grid: tuple[int, ...] = ()  # for the neighborhood backends


def _documents(tokens: int) -> tuple[int, ...]:
    draw, sizes = random.Random(0), []
    while sum(sizes) < tokens:
        sizes.append(min(draw.randint(50, 500), tokens - sum(sizes)))
    return tuple(sizes)


SHAPES = {
    "small": Shape(4, 512, 8, 8, 64, grid=(8, 8, 8)),
    "large": Shape(2, 8192, 16, 16, 128, grid=(16, 16, 32)),
    "documents": Shape(1, 16384, 16, 16, 64, _documents(16384)),
    "grouped": Shape(2, 4096, 32, 8, 128, grid=(16, 16, 16)),
}
KERNEL = (5, 7, 7)


@torch.compiler.disable  # pinned memory cannot be traced
def cu_seqlens(shape: Shape) -> Tensor:
    sizes = shape.documents or [shape.tokens] * shape.rows
    return torch.tensor([0, *accumulate(sizes)], dtype=torch.int32).pin_memory().to(DEVICE, non_blocking=True)


@torch.compiler.disable
def document_ids(shape: Shape) -> Tensor:
    return torch.repeat_interleave(torch.tensor(shape.documents)).pin_memory().to(DEVICE, non_blocking=True)


def heads_first(function: Attend) -> Attend:
    return lambda q, k, v: function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def sdpa(name: str, shape: Shape) -> Attend:
    forced = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    kernel = (forced | {"efficient": SDPBackend.EFFICIENT_ATTENTION}).get(name.removeprefix("sdpa_"))
    groups = shape.heads // shape.kv_heads

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = None
        if shape.documents:
            ids = document_ids(shape)
            mask = (ids[:, None] == ids).tril()
        if name == "sdpa_efficient" and groups > 1:  # it has no groups before torch 2.14
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=k.shape[1] != q.shape[1])

    return heads_first(sdpa_kernel(kernel)(call) if kernel else call)


def flash(name: str, shape: Shape) -> Attend:
    module = import_module({"3": "flash_attn_interface", "4": "flash_attn.cute"}.get(name[-1], "flash_attn"))
    longest = max(shape.documents, default=0)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if shape.documents:
            bounds = cu_seqlens(shape)
            named = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
            output = module.flash_attn_varlen_func(q.squeeze(0), k.squeeze(0), v.squeeze(0), causal=True, **named)
        else:
            output = module.flash_attn_func(q, k, v, causal=True)
        return (output[0] if isinstance(output, tuple) else output).view(q.shape)

    return call


def with_all_heads(shape: Shape, *tensors: Tensor) -> list[Tensor]:
    groups = shape.heads // shape.kv_heads
    return [x.repeat_interleave(groups, 2) if groups > 1 else x for x in tensors]


def torch_varlen(name: str, shape: Shape) -> Attend:
    from torch.nn.attention.varlen import varlen_attn

    longest = max(shape.documents, default=shape.tokens)
    grouped = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
    once = cu_seqlens(shape)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        flat, bounds = (
            [x.flatten(0, 1) for x in (q, *((k, v) if grouped else with_all_heads(shape, k, v)))],
            cu_seqlens(shape) if shape.documents else once,
        )
        return varlen_attn(*flat, bounds, bounds, longest, longest, window_size=(-1, 0), **grouped).view(q.shape)

    return call


def nested(name: str, shape: Shape) -> Attend:
    sizes, once = shape.documents or [shape.tokens], cu_seqlens(shape)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        bounds = cu_seqlens(shape) if shape.documents else once
        known = {"min_seqlen": min(sizes), "max_seqlen": max(sizes)}
        jagged = [
            torch.nested.nested_tensor_from_jagged(x.flatten(0, 1), bounds, **known).transpose(1, 2)
            for x in (q, *with_all_heads(shape, k, v))
        ]
        return scaled_dot_product_attention(*jagged, is_causal=True).transpose(1, 2).values().view(q.shape)

    return call


def xformers(name: str, shape: Shape) -> Attend:
    from xformers.ops import fmha

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        masks = fmha.attn_bias
        mask = (
            masks.BlockDiagonalCausalMask.from_seqlens(shape.documents)
            if shape.documents
            else masks.LowerTriangularMask()
        )
        return fmha.memory_efficient_attention(q, *with_all_heads(shape, k, v), mask)

    return call


def flex(name: str, shape: Shape) -> Attend:
    attend = torch.compile(flex_attention, dynamic=False)
    # This leaves the sorting to torch's own kernel. Triton would compile one for minutes at 16k tokens.
    make = torch.compile(create_block_mask, dynamic=False, options={"triton.persistent_reductions": False})
    options = {"BACKEND": "FLASH"} if name == "flex_flash" else {}

    def blocks() -> Any:
        ids = document_ids(shape) if shape.documents else None

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return q_idx >= kv_idx if ids is None else (q_idx >= kv_idx) & (ids[q_idx] == ids[kv_idx])

        return make(mask_mod, None, None, shape.tokens, shape.tokens, device=DEVICE)

    once, grouped = blocks(), shape.heads != shape.kv_heads
    return heads_first(
        lambda q, k, v: attend(
            q, k, v, block_mask=blocks() if shape.documents else once, enable_gqa=grouped, kernel_options=options
        )
    )


def natten(name: str, shape: Shape) -> Attend:
    from natten import na3d

    kernel = {"natten_cutlass": "cutlass-fna", "natten_hopper": "hopper-fna"}.get(name)
    return lambda *qkv: na3d(*(x.unflatten(1, shape.grid) for x in qkv), KERNEL, backend=kernel).flatten(1, 3)


def fla(name: str, shape: Shape) -> Attend:
    from fla.ops.linear_attn import chunk_linear_attn

    return lambda *qkv: chunk_linear_attn(
        *qkv, scale=1.0, normalize=True, cu_seqlens=cu_seqlens(shape) if shape.documents else None
    )[0]


def fast_transformers(name: str, shape: Shape) -> Attend:
    from fast_transformers.attention import CausalLinearAttention
    from fast_transformers.feature_maps import ActivationFunctionFeatureMap
    from fast_transformers.masking import FullMask, TriangularCausalMask

    module = CausalLinearAttention(shape.dim, ActivationFunctionFeatureMap.factory(lambda x: x))
    causal, rows = TriangularCausalMask(shape.tokens, DEVICE), FullMask(N=shape.rows, M=shape.tokens, device=DEVICE)
    return lambda *qkv: module(*(x.float() for x in qkv), causal, rows, rows).to(qkv[0].dtype)


DIRECT = {
    **dict.fromkeys(("sdpa", "sdpa_flash", "sdpa_cudnn", "sdpa_efficient"), sdpa),
    **dict.fromkeys(("flash_attn", "flash_attn_3", "flash_attn_4"), flash),
    **dict.fromkeys(("flex", "flex_flash"), flex),
    **dict.fromkeys(("natten", "natten_cutlass", "natten_hopper"), natten),
    **{function.__name__: function for function in (torch_varlen, nested, xformers, fla, fast_transformers)},
}


def problem_of(name: str, shape: Shape) -> tuple[Problem, Lengths]:
    only = get_backend(name).limits.only
    pattern = Pattern(causal=True, score="linear" if only == "linear" else "softmax")
    if only == "neighborhood":
        pattern = Pattern(neighborhood=Neighborhood(shape.grid or (shape.tokens,), KERNEL[: len(shape.grid) or 1]))
    lengths = Lengths.fixed(shape.rows, shape.tokens)
    if shape.documents:
        lengths = Lengths.packed([shape.documents], shape.tokens)
    sizes = (shape.heads, shape.kv_heads, shape.dim, shape.dim)
    return Problem(pattern, *sizes, torch.bfloat16, DEVICE, lengths.batching), lengths


def steps_of(name: str, shape: Shape, compiled: bool) -> list[Callable[[], Any]]:
    """Ours, and the direct call's."""
    backend, (problem, lengths) = get_backend(name), problem_of(name, shape)
    backend.require(problem)
    inputs, once = Case(backend, problem, lengths).random_inputs(), backend.plan(problem, lengths)
    qkv = [x.requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend_in_order(q, k, v, backend.plan(problem, lengths) if shape.documents else once)

    calls = [torch.compile(call) if compiled else call for call in (ours, DIRECT[name](name, shape))]
    steps = [lambda call=call: torch.autograd.grad(call(*qkv), qkv, inputs.output_gradient) for call in calls]
    for our, their in zip(*(step() for step in steps), strict=True):
        assert (our - their).float().norm() < 0.1 * our.float().norm(), "the two calls compute different functions"
    return steps


def launch_ms(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - start)


def gpu_ms(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(REPEATS):
            step()
        torch.cuda.synchronize()
    events = trace.profiler.kineto_results.events()
    return sum(event.duration_ns() for event in events if event.device_type().name == "CUDA") / REPEATS / 1e6


def measure(name: str, labels: list[str], compiled: bool, parent: Connection) -> None:
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    pairs, lines = {}, []
    for label in labels:
        try:
            pairs[label] = steps_of(name, SHAPES[label], compiled)
        except UnavailableError as error:
            lines.append(f"{name}, {label}: {error}")
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    # Launches first, since they stay slower once the profiler has been attached.
    launches = {label: [list(map(launch_ms, steps)) for _ in range(LAUNCHES)] for label, steps in pairs.items()}
    for label, steps in pairs.items():
        first, second, third, fourth = (gpu_ms(steps[side]) for side in (0, 1, 1, 0))
        ours, direct = min(first, fourth), min(second, third)
        our_launch, direct_launch = map(statistics.median, zip(*launches[label], strict=True))
        launch = f"launch {our_launch:.3f} and {direct_launch:.3f} ({our_launch / direct_launch:.2f}×)"
        lines.append(f"{name}, {label}: {ours:.3f} ms, direct {direct:.3f} ({ours / direct - 1:+.1%}); {launch}")
    parent.send("\n".join(lines))


def main(*words: str) -> None:
    if unknown := set(words) - {*DIRECT, *SHAPES, "compiled"}:
        sys.exit(f"{', '.join(sorted(unknown))}: choose from {', '.join([*DIRECT, *SHAPES])}.")
    names, shapes = ([x for x in known if x in words] or list(known) for known in (DIRECT, SHAPES))
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    context, children = multiprocessing.get_context("fork"), []
    for name in names:
        backend = get_backend(name)
        labels = [x for x in shapes if not backend.limits.refuse_anywhere(problem_of(name, SHAPES[x])[0])]
        compiles = backend.tunes_itself or DIRECT[name] in (flex, fast_transformers) or name == "flash_attn_4"
        for some in [[label] for label in labels] if compiles else [labels]:
            ours, theirs = context.Pipe()
            context.Process(target=measure, args=(name, some, "compiled" in words, theirs)).start()
            theirs.close()
            children.append((f"{name}, {', '.join(some)}", ours))
    ready = [answer(child) for _, child in children]
    for (label, child), is_ready in zip(children, ready, strict=True):
        if is_ready:
            child.send("go")
        print((is_ready and answer(child)) or f"{label}: failed, with the error above", flush=True)
    sys.exit(not all(ready))


def answer(child: Connection) -> str | None:
    try:
        return str(child.recv())
    except EOFError:
        return None


if __name__ == "__main__":
    main(*sys.argv[1:])
