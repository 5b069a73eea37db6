"""FlashAttention 4, which compiles its kernels with CuTe DSL at their first call."""

import hashlib
import os
import sys
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Kernels, Library, Limits, UnavailableError, torch_cuda
from attnbench.attention.backends.flash_common import (
    FLASH_FEATURES,
    RESTORE_VERSION_4,
    FlashWithOurOp,
    KernelArguments,
    define_op,
)
from attnbench.attention.problem import Problem

FLASH_ATTN_4_LIBRARY = Library(
    "flash-attn-4",
    "flash_attn.cute.interface",
    'pip install "flash-attn-4[cu13]>=4.0.0b43"',
    "Leave out `[cu13]` for CUDA 12. Install it after flash-attn 2, which overwrites some of its files. "
    "It compiles each kernel for some seconds, and keeps it in `FLASH_ATTENTION_CUTE_DSL_CACHE_DIR`, which is in the "
    "temporary folder by default.",
)
GROUPS_NEED_EQUAL_HEADS = "on Hopper it trains grouped KV heads only with queries and values of one head size"
FLASH_ATTN_4 = Kernels("flash-attn 4", r"kernel_cutlass.*(flash_attncute|FlashAttention)")


class OnVersion4(Backend):
    """A backend that runs FlashAttention 4's kernels."""

    library = FLASH_ATTN_4_LIBRARY
    often_fastest = True

    def is_installed(self) -> bool:
        return FLASH_ATTN_4_LIBRARY.version() is not None  # version 2 has an older module of the same name

    def install_command(self) -> str:
        command = super().install_command()
        return command.replace("[cu13]", "") if torch_cuda().startswith("12") else command

    def load(self) -> None:
        # It reads this at import. Without the cache, every trial would compile the kernels again.
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
        if self.is_installed():
            _require_own_files()
        super().load()

    def compilations(self) -> int:
        interface = sys.modules.get(FLASH_ATTN_4_LIBRARY.module)
        caches = [x.compile_cache for x in vars(interface).values() if hasattr(x, "compile_cache")] if interface else []
        return sum(len(getattr(cache, "cache", cache)) for cache in caches)


@cache
def _require_own_files() -> None:
    """Raise UnavailableError where version 2, which shares its package, is in its way."""
    try:
        import_module("flash_attn")
    except Exception as error:
        raise UnavailableError(
            "broken",
            f"it shares its package with a flash-attn 2 that does not load ({type(error).__name__}: {error}). "
            f"Repair that, or remove it: pip uninstall -y flash-attn && {RESTORE_VERSION_4}",
        ) from error
    for file in metadata.files(FLASH_ATTN_4_LIBRARY.name) or ():
        if file.hash and file.as_posix() == "flash_attn/cute/interface.py":
            path = Path(file.locate())
            digest = hashlib.new(file.hash.mode, path.read_bytes() if path.exists() else b"").digest()
            if urlsafe_b64encode(digest).decode().rstrip("=") != file.hash.value:
                message = f"installing or removing flash-attn 2 has changed flash-attn-4's files: {RESTORE_VERSION_4}"
                raise UnavailableError("broken", message)


def _keywords(given: KernelArguments) -> dict[str, Any]:
    window = given.reach if given.reach >= 0 else None
    return {
        "cu_seqlens_q": given.cu_seqlens_q,
        "cu_seqlens_k": given.cu_seqlens_k,
        "max_seqlen_q": given.max_seqlen_q,
        "max_seqlen_k": given.max_seqlen_k,
        "softmax_scale": given.scale,
        "causal": given.causal,
        "window_size_left": window,
        "window_size_right": window,
        "softcap": given.softcap,
        "learnable_sink": given.sinks,
    }


# These two are below its autograd function, and are what torch's own FlexAttention template calls.
def _forward(qkv: Sequence[Tensor], given: KernelArguments) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    out, lse, *_ = _flash_attn_fwd(*qkv, return_lse=True, **_keywords(given))
    return out, lse


def _backward(
    d_out: Tensor, qkv: Sequence[Tensor], out: Tensor, lse: Tensor, gradients: Sequence[Tensor], given: KernelArguments
) -> Tensor | None:
    from flash_attn.cute.interface import _flash_attn_bwd

    dq, dk, dv = gradients
    found = _flash_attn_bwd(
        *qkv, out, d_out, lse, dq=dq, dk=dk, dv=dv, deterministic=given.deterministic, **_keywords(given)
    )
    return None if given.sinks is None else found[3]


class FlashAttn4(OnVersion4, FlashWithOurOp):
    name = "flash_attn_4"
    summary = "FlashAttention 4, for Hopper and Blackwell: dense, window and varlen calls"
    limits = Limits(
        {"cuda": FLASH_FEATURES | {"sinks"}},
        half_on_cuda=True,
        max_head_dim=256,
        head_dim_multiple=8,
        capability=(9, 0),
    )
    kernels = (FLASH_ATTN_4,)
    public_call = "flash_attn.cute.{}[0]"
    op = staticmethod(define_op(name, _forward, _backward))

    def refuse(self, problem: Problem) -> list[str]:
        major, dims = torch.cuda.get_device_capability(problem.device)[0], (problem.qk_dim, problem.v_dim)
        if major in (10, 11) and max(dims) > 128 and dims not in ((192, 128), (256, 256)):
            return ["on this card its heads hold at most 128 channels, or else 256, or 192 with values of 128"]
        if major == 9 and problem.backward and problem.heads != problem.kv_heads and dims[0] != dims[1]:
            return [GROUPS_NEED_EQUAL_HEADS]
        if major == 12 and problem.pattern.sinks and problem.backward:
            return ["on this card it has no backward pass with sinks"]
        if major == 12 and self.option("deterministic"):
            return ["on this card it has no deterministic backward pass"]
        return super().refuse(problem)


BACKENDS = [FlashAttn4()]
