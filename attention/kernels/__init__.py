"""Triton kernels for the two patterns that no library runs near the hardware's limit.

They take [tokens, heads, channels] with any token and head strides, and int32 cu_seqlens of the documents in it. Each
pass is a custom op, which a compiler takes whole.
"""
