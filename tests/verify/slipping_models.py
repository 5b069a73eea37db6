"""Models with a slip in their attention call, and sound ones that look like them."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention as flex


def diagonal_blocks(tokens, block=128):
    count = tokens // block
    indices = (torch.arange(count)[:, None] + torch.arange(count)) % count
    counts = torch.ones(1, 1, count, dtype=torch.int32)
    return flex.BlockMask.from_kv_blocks(counts, indices.int()[None, None], BLOCK_SIZE=block)


class Net(nn.Module):
    def __init__(self, kind="sound", width=32):
        super().__init__()
        self.kind = kind
        self.embedding, self.qkv = nn.Embedding(256, width), nn.Linear(width, 3 * width)
        self.out, self.head = nn.Linear(width, width), nn.Linear(width, 256)

    def arguments(self, tokens):
        causal = torch.ones(tokens, tokens, dtype=torch.bool).tril()
        return {
            "sound": {"attn_mask": causal, "dropout_p": 0.1 * self.training},
            "dropout": {"dropout_p": 0.1},
            "float": {"attn_mask": causal.float()},
        }[self.kind]

    def attend(self, q, k, v):
        if self.kind == "lists":
            return flex.flex_attention(q, k, v, block_mask=diagonal_blocks(q.shape[2]))
        if self.kind == "mod":
            mask = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, q.shape[2], q.shape[2], device="cpu")
            return flex.flex_attention(q, k, v, block_mask=mask)
        return functional.scaled_dot_product_attention(q, k, v, **self.arguments(q.shape[2]))  # the call

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids)
        y = self.attend(*self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4))
        logits = self.head(x + self.out(y.transpose(1, 2).flatten(2)))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def numbered_rows(batch_size):
    """Two documents and padding, which the mask numbers."""
    positions = torch.cat([torch.arange(12), torch.arange(14), torch.arange(6)]).repeat(batch_size, 1)
    mask = torch.tensor([1] * 12 + [2] * 14 + [0] * 6).repeat(batch_size, 1)
    while True:
        ids = torch.randint(1, 256, positions.shape) * (mask > 0)
        yield {
            "input_ids": ids,
            "labels": ids.masked_fill(mask == 0, -100),
            "position_ids": positions,
            "attention_mask": mask,
        }
