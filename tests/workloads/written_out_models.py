"""Models that write their attention out."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Causal(nn.Module):
    """As minGPT has it."""

    def __init__(self, dropout):
        super().__init__()
        self.qkv, self.drop = nn.Linear(32, 96), nn.Dropout(dropout)
        self.register_buffer("seen", torch.ones(64, 64).tril()[None, None])

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        (q, k, v), tokens = self.heads(x), x.shape[1]
        scores = (q @ k.mT / 4).masked_fill(self.seen[:, :, :tokens, :tokens] == 0, -torch.inf)
        return (self.drop(scores.softmax(-1)) @ v).transpose(1, 2).flatten(2)


class Interrupted(Causal):
    def forward(self, x):
        q, k, v = self.heads(x)
        weights = (q @ k.mT).softmax(-1)
        torch._dynamo.graph_break()
        return (weights @ v).transpose(1, 2).flatten(2)


class Torchs(nn.Module):
    """It computes the weights, by default, and drops them."""

    def __init__(self, dropout):
        super().__init__()
        self.heads = nn.MultiheadAttention(32, 2, dropout, batch_first=True)

    def forward(self, x):
        return self.heads(x, x, x)[0]


class Net(nn.Module):
    def __init__(self, layer="Causal", dropout=0.0, reentrant=None, rows=None):
        super().__init__()
        self.embed, self.out, self.reentrant, self.rows = nn.Embedding(100, 32), nn.Linear(32, 100), reentrant, rows
        self.layers = nn.ModuleList(globals()[layer](dropout) for _ in range(2))

    def forward(self, input_ids, labels):
        assert self.rows in (None, len(input_ids))
        x = self.embed(input_ids)
        for layer in self.layers:
            x = x + (layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant))
        return F.cross_entropy(self.out(x).flatten(0, 1), labels.flatten())


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)
