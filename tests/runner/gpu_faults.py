"""Backends that fail on a GPU once they are being timed, after they have passed the check."""

import torch

from attnbench.attention import register


def sdpa(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def after_the_check(name, fault):
    calls = iter(range(10**9))

    @register(name, supports={"causal"})
    def backend(q, k, v, plan):
        if next(calls) > 12:
            fault(q.device)
        return sdpa(q, k, v)


def fill_the_card(device):
    torch.empty(torch.cuda.get_device_properties(device).total_memory, dtype=torch.uint8, device=device)


def write_out_of_bounds(device):
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton looks names up in the module

    @triton.jit
    def far_away(pointer):
        tl.store(pointer + (1 << 42), 1.0)

    far_away[(1,)](torch.empty(1, device=device))


after_the_check("fills_the_card", fill_the_card)
after_the_check("writes_out_of_bounds", write_out_of_bounds)
