"""The names of the backends, known without importing torch."""

from collections.abc import Iterable
from difflib import get_close_matches

ENTRY_POINT_GROUP = "attnbench.backends"

# Name: the file under backends/ whose BACKENDS holds it.
BUILT_IN = {
    "sdpa": "sdpa",
    "sdpa_flash": "sdpa",
    "sdpa_cudnn": "sdpa",
    "sdpa_efficient": "sdpa",
    "sdpa_math": "sdpa",
    "naive": "naive",
    "nested": "torch_varlen",
    "torch_varlen": "torch_varlen",
    "flex": "flex",
    "flash_attn": "flash_attn",
    "xformers": "xformers",
    "natten": "natten",
    "natten_cutlass": "natten",
    "natten_hopper": "natten",
    "linear_chunked": "linear_chunked",
    "fast_transformers": "fast_transformers",
    "fla": "fla",
    "fused_bias": "fused",
    "fused_linear": "fused",
}

# Kernels that have no backend, by the first number of the compute capability that they need.
NOT_BUILT_IN = {9: "FlashAttention 3 and 4", 10: "FlashAttention 4"}


def unknown_backend(name: str, known: Iterable[str]) -> str:
    known = list(known)
    guesses = [longer for longer in known if longer.startswith(name)] or get_close_matches(name, known, n=1)
    hint = f' Did you mean "{guesses[0]}"?' if guesses else ""
    return f'unknown backend "{name}".{hint} `attnbench backends` lists them.'
