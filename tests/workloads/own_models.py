"""Models as users would bring them."""

import itertools

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from attnbench.attention import Attention, Pattern


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.out = nn.Embedding(100, 128), nn.Linear(128, 100)
        layer = nn.TransformerEncoderLayer(128, 2, 64, dropout, "gelu")
        self.stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids, labels, attention_mask=None):
        padding = None if attention_mask is None else ~attention_mask
        x = self.stack(self.embed(input_ids).transpose(0, 1), src_key_padding_mask=padding).transpose(0, 1)
        return cross_entropy(self.out(x).flatten(0, 1), labels.flatten())


class Perceiver(nn.Module):
    def __init__(self):
        super().__init__()
        self.latents, self.kv = nn.Parameter(torch.randn(2, 5, 64)), nn.Linear(8, 256)

    def forward(self, signals):
        k, v = self.kv(signals).unflatten(-1, (2, 2, 64)).permute(2, 0, 3, 1, 4)
        return {"loss": scaled_dot_product_attention(self.latents.expand(len(k), -1, -1, -1), k, v).square().mean()}


def signals(batch_size, lengths=(40,)):
    return ({"signals": torch.randn(batch_size, length, 8)} for length in itertools.islice(itertools.cycle(lengths), 7))


class Decoder(nn.Module):
    def __init__(self, how="module"):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(100, 128), nn.Linear(128, 384), nn.Linear(128, 100)
        self.attend = Attention(Pattern(causal=True)) if how == "module" else None
        self.how = how

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).unbind(2)
        if self.how == "module":
            x = x + self.attend(q, k, v).flatten(2)
        elif self.how == "sdpa":
            heads_first = (t.transpose(1, 2) for t in (q, k, v))
            x = x + scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.out(x)
        return logits if self.how == "logits" else cross_entropy(logits.flatten(0, 1), labels.flatten())


class Distilled(nn.Module):
    """Of its six calls, a teacher makes two and a frozen layer one. The others are trained."""

    def __init__(self, reentrant):
        super().__init__()
        self.embed, self.query = nn.Embedding(100, 128).requires_grad_(False), nn.Linear(64, 64)
        self.reentrant = reentrant

    def forward(self, input_ids, labels):
        def layer(x):
            return scaled_dot_product_attention(x, x, x)

        x = self.embed(input_ids).unflatten(-1, (2, 64)).transpose(1, 2)
        with torch.no_grad():
            target = layer(layer(x))
        x = layer(x)
        x = layer(scaled_dot_product_attention(self.query(x), x, x))
        return (checkpoint(layer, x, use_reentrant=self.reentrant) - target).square().mean()


class Awkward(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.embed, self.how = nn.Embedding(100, 128), how

    def forward(self, input_ids, labels):
        x, mask = self.embed(input_ids)[:, None], None
        if self.how == "five dimensions":
            x = x[None]
        elif self.how == "channels first":
            x = x.mT.contiguous().mT
        elif self.how == "mask":
            mask = torch.eye(x.shape[2], dtype=torch.bool)
        elif self.how == "expanded mask":
            x = x.expand(-1, 2, -1, -1)
            mask = torch.ones(x.shape[2], dtype=torch.bool).expand(1, 2, x.shape[2], -1)
        elif self.how == "flex":
            from torch.nn.attention.flex_attention import flex_attention

            return flex_attention(x, x, x).square().mean()
        elif self.how == "varlen":
            from flash_attn import flash_attn_varlen_func

            x, bounds = x[0].transpose(0, 1), torch.tensor([0, 8, x.shape[2]], dtype=torch.int32)
            for _ in range(3):
                x = flash_attn_varlen_func(x, x, x, bounds, bounds, len(x), len(x))
            return x.square().mean()
        return scaled_dot_product_attention(x, x, x, mask).square().mean()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Decoder("sdpa")

    def training_step(self, batch, batch_idx):
        loss = self.net(batch["input_ids"], batch["labels"])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5), "interval": "step"}]


class Scheduled(Lit):
    def __init__(self, interval):
        super().__init__()
        self.interval = interval

    def configure_optimizers(self):
        optimizer, steps = torch.optim.SGD(self.parameters(), lr=0.1), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


class LogsItsRate(Lit):
    def training_step(self, batch, batch_idx):
        self.log("lr", self.optimizers().param_groups[0]["lr"])
