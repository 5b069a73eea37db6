"""Lightning, which logs its loss and its checkpoints to the MLflow server that the first argument names."""

import argparse

import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.qkv = nn.Linear(width, 3 * width)

    def training_step(self, batch):
        q, k, v = self.qkv(batch).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        loss = scaled_dot_product_attention(q, k, v, is_causal=True).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("server")
parser.add_argument("--steps", type=int, default=100_000)
flags = parser.parse_args()

logger = MLFlowLogger("tiny", tracking_uri=flags.server, log_model=True)
trainer = lightning.Trainer(max_steps=flags.steps, accelerator="cpu", logger=logger, log_every_n_steps=2)
trainer.fit(Model(), DataLoader(torch.randn(4000, 24, 32), batch_size=4))
print(f"trained {trainer.global_step} steps")
