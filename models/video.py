"""A video classifier whose tokens attend to their neighborhood in space and time."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from attnbench.attention import Lengths, Pattern, Plan
from attnbench.attention.flops import forward_flops
from attnbench.attention.problem import Problem
from attnbench.models.layers import Block, Blocks, Model, SelfAttention, init_like_gpt2, matmul_weights
from attnbench.models.settings import VideoSettings


class Tubelets(nn.Module):
    """One token for each box of pixels: a strided 3D convolution, written as the matmul that it is."""

    def __init__(self, settings: VideoSettings) -> None:
        super().__init__()
        self.box = settings.tubelet
        self.project = nn.Linear(3 * math.prod(self.box), settings.width)
        self.positions = nn.ParameterList(torch.randn(size, settings.width) * 0.02 for size in settings.grid)

    def forward(self, clips: Tensor) -> Tensor:
        """uint8 [batch, frames, height, width, 3] in; [batch, tokens, width] out, in raster order."""
        (batch, frames, height, width, _), (deep, high, wide) = clips.shape, self.box
        boxes = clips.view(batch, frames // deep, deep, height // high, high, width // wide, 3 * wide)
        pixels = boxes.permute(0, 1, 3, 5, 2, 4, 6).flatten(4).flatten(1, 3).to(self.project.weight.dtype)
        position = self.positions[0]
        for axis in range(1, len(self.positions)):
            position = (position[:, None] + self.positions[axis]).flatten(0, 1)
        return self.project(pixels / 127.5 - 1) + position  # type: ignore[no-any-return]


class VideoTransformer(Model):
    def __init__(self, settings: VideoSettings) -> None:
        super().__init__()
        head_dim = settings.width // settings.heads
        pattern = Pattern(neighborhood=settings.neighborhood, dropout=settings.dropout)
        self.problem = Problem(pattern, settings.heads, settings.heads, head_dim, head_dim)

        self.tubelets = Tubelets(settings)
        self.blocks = Blocks(
            Block(SelfAttention(settings.width, self.problem), settings.dropout) for _ in range(settings.layers)
        )
        self.norm = nn.LayerNorm(settings.width)
        self.classify = nn.Linear(settings.width, settings.classes)
        init_like_gpt2(self, settings.layers)

    def forward(self, clips: Tensor, labels: Tensor, plan: Plan) -> Tensor:
        """The mean loss over [batch] labels."""
        x = plan.order.leave(self.blocks(plan.order.enter(self.tubelets(clips)), plan))
        return cross_entropy(self.classify(self.norm(x).mean(1)).float(), labels)

    def flops(self, lengths: Lengths) -> int:
        weights = matmul_weights(self.blocks) + matmul_weights(self.tubelets)
        return 2 * weights * lengths.tokens + len(self.blocks) * forward_flops(self.problem, lengths)


def build(settings: VideoSettings, seq_len: None) -> VideoTransformer:
    return VideoTransformer(settings)
