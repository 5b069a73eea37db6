"""Our two kernels and the neighborhood backends beside the libraries: forward + backward in bf16, on a GPU.

python benchmarks/operators.py [NAME ...]

Small operators are bound by the host, so the kernels' own time stands beside triton.testing.do_bench's and the host's.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from attnbench.attention import Buckets, Lengths, Neighborhood, Pattern
from attnbench.attention.backend import UnavailableError, attend
from attnbench.attention.check.case import Case, differentiate, step_arguments
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend

BIAS = dict.fromkeys(("fused_bias", "flex", "sdpa", "xformers"), Pattern(bias=Buckets(), scale=1.0))
LINEAR = dict.fromkeys(("fused_linear", "fla", "fast_transformers"), Pattern(score="linear", causal=True))
SOFTMAX = {"sdpa_cudnn": Pattern(causal=True)}
NEAR = dict.fromkeys(
    ("natten_hopper", "natten", "flex", "flex_flash"), Pattern(neighborhood=Neighborhood((12, 20, 30), (7, 7, 11)))
)

# Rows, tokens, heads and the channels of q and k; v has 64. Then each backend's pattern.
COMPARISONS = {
    "bias": ((4, 4096, 12, 64), BIAS | {"flash_attn": Pattern()}),
    "bias_short": ((32, 512, 12, 64), BIAS | {"flash_attn": Pattern()}),
    "linear": ((24, 1024, 16, 64), LINEAR | SOFTMAX),
    "linear_long": ((2, 16384, 16, 64), LINEAR | SOFTMAX),
    "linear_wide": ((24, 1024, 16, 256), LINEAR),
    "neighborhood": ((4, 7200, 12, 64), NEAR | {"sdpa_cudnn": Pattern()}),
}
REPEATS = 20


def stepper(name: str, pattern: Pattern, rows: int, tokens: int, heads: int, qk_dim: int) -> Callable[[], None]:
    device, backend = torch.device("cuda", 0), get_backend(name)
    problem = Problem(pattern, heads, heads, qk_dim, 64, torch.bfloat16, device)
    backend.require(problem)
    case = Case(backend, problem, Lengths.fixed(rows, tokens))
    arguments, gradient = step_arguments(case)
    return lambda: differentiate(attend(**arguments), arguments, gradient)


def launch_ms(step: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - start)


def kernel_ms(step: Callable[[], None]) -> float:
    # A compile's autotuning would count as the step's kernels.
    with torch.compiler.set_stance("fail_on_recompile"), profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(REPEATS):
            step()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in trace.key_averages()) / REPEATS / 1000


def main(*names: str) -> None:
    if unknown := set(names) - COMPARISONS.keys():
        sys.exit(f"{', '.join(sorted(unknown))}: choose from {', '.join(COMPARISONS)}.")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    from triton.testing import do_bench

    torch.autograd.set_multithreading_enabled(False)
    torch._dynamo.config.automatic_dynamic_shapes = False  # flex gets a kernel for each shape, and keeps them all
    rows = []
    for comparison in names or COMPARISONS:
        shape, patterns = COMPARISONS[comparison]
        for name, pattern in patterns.items():
            label = f"{comparison}, {' × '.join(map(str, shape))}, {name}"
            try:
                step = stepper(name, pattern, *shape)
            except UnavailableError as error:
                print(f"{label}: {error}")
                continue
            whole = do_bench(step, warmup=50, rep=150, return_mode="median")
            rows.append((label, step, whole, min(launch_ms(step) for _ in range(5))))
    # Last, since launches stay slower once the profiler has been attached.
    for label, step, whole, launch in rows:
        print(f"{label}: kernels {kernel_ms(step):.3f} ms, do_bench {whole:.3f}, launch {launch:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
