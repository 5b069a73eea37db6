"""A build for `kernels`, in plain torch, with the parameters of FlashAttention 3. It returns `lse` too, as some do."""

from .flash_attn_interface import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
