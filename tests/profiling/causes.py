"""Planted causes of findings: backends, and a loader. A comment names each line that a finding should give."""

import time

import torch

from attnbench.attention import register

sdpa = torch._C._nn.scaled_dot_product_attention


@register("clean", supports={"causal", "padded"})
def clean(q, k, v, plan):
    return sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True).transpose(1, 2)


@register("syncs", supports={"causal"})
def syncs(q, k, v, plan):
    assert q[0, 0, 0, 0].item() < 1e6  # syncs
    return clean(q, k, v, plan)


@register("copies", supports={"causal"})
def copies(q, k, v, plan):
    return clean(q, k, v.transpose(1, 2).contiguous().transpose(1, 2), plan)  # copies


@register("sinks_to_math", supports={"causal"})
def sinks_to_math(q, k, v, plan):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return clean(q, k, v, plan)


@register("breaks", supports={"causal"})
def breaks(q, k, v, plan):
    print(end="")  # breaks
    return clean(q, k, v, plan)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(64, 192)

    def forward(self, x, name):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        gain = 2 if name == "odd" else 1  # recompiles
        return gain * torch.nn.functional.scaled_dot_product_attention(q, k, v).square().mean()


def batches(sleep=0.0, names=("even",)):
    x = torch.randn(2, 256, 64)
    while True:
        for name in names:
            time.sleep(sleep) if sleep else None
            yield {"x": x, "name": name}


def slowly(plan, problem, lengths):
    time.sleep(0.05)


register("plans_slowly", supports={"causal", "padded"}, prepare=slowly)(clean)
inner = torch.compile(lambda q: q + 0, dynamic=False, backend="eager")  # meets the limit


@register("compiles_inside")
def compiles_inside(q, k, v, plan):
    return sdpa(*(x.transpose(1, 2) for x in (inner(q), k, v))).transpose(1, 2)


def growing_batches():
    for number in range(100_000):
        yield {"x": torch.randn(2, 8 + number % 40, 64), "name": "even"}
