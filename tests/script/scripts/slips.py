"""A training with the slips that its arguments name."""

import itertools
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

SLIPS, TOKENS = sys.argv[1:], 256 if "lists" in sys.argv else 32
POSITIONS = torch.cat([torch.arange(12), torch.arange(TOKENS - 12)])[None]
NUMBERS = (POSITIONS == 0).cumsum(1)[0]
CAUSAL = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.qkv, self.head = nn.Embedding(64, 32), nn.Linear(32, 96), nn.Linear(32, 64)

    def forward(self, ids, position_ids=None):
        q, k, v = self.qkv(self.embedding(ids)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if "lists" in SLIPS:
            lists = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)
            with torch.no_grad():  # on CPU it has no backward pass
                y = flex_attention(q.detach(), k.detach(), v.detach(), block_mask=BlockMask.from_kv_blocks(*lists))
        else:
            mask = CAUSAL if "leak" in SLIPS else CAUSAL & (NUMBERS[:, None] == NUMBERS)
            dropout = 0.1 if "dropout" in SLIPS else 0.0
            y = functional.scaled_dot_product_attention(q, k, v, mask, dropout)  # the call
        return self.head(y.transpose(1, 2).flatten(2)).square().mean()


model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in itertools.count():
    batch = [torch.randint(64, (2, TOKENS)), *([] if "lists" in SLIPS else [POSITIONS])]
    if "nan" in SLIPS and step == 6:
        model.embedding.weight.data.fill_(torch.nan)
    if step == 9:  # the first start has ended by then
        with torch.no_grad():
            model.eval()(*batch)
        model.train()
    model(*batch).nan_to_num().backward()
    optimizer.step()
    optimizer.zero_grad()
