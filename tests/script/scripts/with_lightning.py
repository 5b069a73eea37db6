"""Lightning, loader workers, and attention inside torch's own module."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Encoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)

    def training_step(self, batch):
        return (self.layer(batch[0]) - batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    loader = DataLoader(TensorDataset(torch.randn(4000, 24, 32)), batch_size=4, num_workers=2)
    lightning.Trainer(max_epochs=100, accelerator="cpu", accumulate_grad_batches=2).fit(Encoder(), loader)
