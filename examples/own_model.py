"""A model that knows nothing of attnbench. Rank it with: attnbench run examples/own_model.yaml"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

FEATURES, CLASSES = 32, 10


class Classifier(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURES, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.classify = nn.Linear(width, CLASSES)

    def forward(self, signals: Tensor, labels: Tensor) -> Tensor:
        x = self.embed(signals)
        for layer in self.layers:
            x = layer(x)
        return cross_entropy(self.classify(x.mean(1)), labels)


def build(width: int, layers: int) -> nn.Module:
    return Classifier(width, layers)


def batches(batch_size: int, seq_len: int) -> Iterator[dict[str, Tensor]]:
    signals, labels = torch.randn(8, batch_size, seq_len, FEATURES), torch.randint(CLASSES, (8, batch_size))
    while True:
        for step in range(8):
            yield {"signals": signals[step], "labels": labels[step]}
