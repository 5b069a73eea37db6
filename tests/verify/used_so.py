"""A training of two layers that uses its attention calls in one way. As a script: `used_so.py HOW STEPS [FILE]`."""

import sys

import torch
from torch.nn import functional


def sdpa(q, k, v):
    return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(
        1, 2
    )


def train(attend, how, steps, updates, *, channels=8, **kind):
    """The first step is plain, but for a script that is ranked. Each update is appended to `updates`."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(**kind)

    weights = [torch.nn.Parameter(random(16, 3 * 2 * channels) / 4) for _ in range(2)]
    optimizer = torch.optim.SGD(weights, 1e-3)
    for step in range(steps):
        way = how if step else None
        rows, tokens = 3 if way == "third row" else 2, {"remainder": 21, "long": 48}.get(way, 32)
        x, loss = random(rows, tokens, 16), 0
        for weight in weights:
            qkv = (x @ weight).view(rows, tokens, 3, 2, channels).unbind(2)
            q, k, v = qkv if way == "offset" else (part.clone() for part in qkv)
            output = attend(q.detach() if way == "frozen" else q, k, v)
            target = random(rows, 2, tokens, channels)
            if way == "gradient's layout":
                loss = loss + (output.transpose(1, 2).reshape(-1) * target.view(-1)).sum()
            else:
                loss = loss + (output.reshape(-1) * target.view(-1)).sum()
        if way == "second pass":
            loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        updates.append([weight.grad for weight in weights])
        optimizer.zero_grad()
    return updates


if __name__ == "__main__":
    made = []
    try:
        train(sdpa, sys.argv[1], int(sys.argv[2]), made)
    finally:
        for file in sys.argv[3:]:
            torch.save(made, file)
