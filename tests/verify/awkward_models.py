"""Models on which a check is easily blind, or easily unfair."""

import time

import torch
from torch import nn
from torch.nn import functional as F

from attnbench.attention import Attention, Pattern


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm, self.qkv, self.out = kind, nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)
        self.gate = nn.Parameter(torch.zeros(()) if kind == "zeros" else torch.ones(()))
        self.route, self.experts = nn.Linear(64, 8), nn.Parameter(torch.randn(8, 64, 64) / 8)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        if self.kind == "by hand":
            scores = q @ k.mT / 32**0.5
            y = scores.softmax(-1).square() @ v  # by hand
        elif self.kind == "five dimensions":
            y = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]  # five dimensions
        else:
            y = F.scaled_dot_product_attention(q, k, v)
        x = x + self.gate * self.out(y.transpose(1, 2).flatten(2))
        if self.kind == "experts":
            weight, chosen = self.route(x).softmax(-1).max(-1)
            x = x + 4 * weight[..., None] * (x[..., None] * self.experts[chosen]).sum(-2)
        return x


class Net(nn.Module):
    def __init__(self, kind="plain"):
        super().__init__()
        kinds = [kind, "plain"] if kind == "by hand" else [kind] * 2
        self.kind, self.first, self.last = kind, nn.Linear(16, 64), nn.Linear(64, 16)
        self.blocks = nn.Sequential(*map(Block, kinds))

    def forward(self, x):
        h = self.first(x)
        if self.kind == "noise":  # in the dtype of the activations, and in eval() too
            h = h + torch.rand(len(x), 1, 1, device=x.device) * torch.randn_like(h)
        loss = F.mse_loss(self.last(self.blocks(h)).float(), x.float())
        return (h, self.last.bias.square().mean(), loss) if self.kind == "two scalars" else loss


def signals(batch_size, opening=0.0, count=1000):
    time.sleep(opening)
    return ({"x": torch.randn(batch_size, 48, 16)} for _ in range(count))


def all_by_hand():
    model = Net("by hand")
    model.blocks[1].kind = "by hand"
    return model


class Convolving(nn.Module):
    """Its attention keeps documents apart, and its convolution does not."""

    def __init__(self, size):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(256, 32), nn.Conv1d(32, 32, size), nn.Linear(32, 256)
        self.attend = Attention(Pattern(causal=True))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        x = self.mix(F.pad(x.mT, (self.mix.kernel_size[0] - 1, 0))).mT[:, :, None].contiguous()
        return F.cross_entropy(self.out(self.attend(x, x, x)[:, :, 0]).flatten(0, 1), labels.flatten())


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=256))


class Wrapped(nn.Module):
    def __init__(self, own_loss):
        super().__init__()
        self.inner, self.own_loss = llama(), own_loss

    def forward(self, input_ids, labels):
        if self.own_loss:
            return F.cross_entropy(self.inner(input_ids).logits.flatten(0, 1), labels.flatten())
        return self.inner.forward(input_ids, labels=labels).loss


def packed_rows(batch_size, ones):
    positions = torch.cat([torch.arange(12), torch.arange(20)]).repeat(batch_size, 1)
    while True:
        ids = torch.randint(256, positions.shape)
        batch = {"input_ids": ids, "labels": ids, "position_ids": positions}
        yield batch | ({"attention_mask": torch.ones_like(ids)} if ones else {})
