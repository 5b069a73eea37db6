"""A language model with linear attention: FAVOR+ or ELU + 1 features, or softmax to compare with."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, linear

from attnbench.attention import Lengths, Pattern, Plan
from attnbench.attention.flops import forward_flops
from attnbench.attention.layout.order import upload
from attnbench.attention.problem import Problem
from attnbench.models.fast.loss import IGNORE
from attnbench.models.layers import (
    MASKED_SHARE,
    Block,
    Blocks,
    Model,
    SelfAttention,
    Vocabulary,
    at_masked,
    init_like_gpt2,
    matmul_weights,
)
from attnbench.models.settings import PerformerSettings

_FLOOR = 1e-4  # keeps every weight positive
_CEILING = 10.0  # its exponential fits fp16


def orthogonal_features(count: int, dim: int, generator: torch.Generator | None = None) -> Tensor:
    """[count, dim] on the host. Each row is Gaussian, and each block of `dim` rows is orthogonal."""
    gaussian = torch.randn(2, -(-count // dim), dim, dim, generator=generator, device="cpu", dtype=torch.float32)
    basis, triangle = torch.linalg.qr(gaussian[0])
    # Without this sign, QR's directions are not uniform, and the estimate is biased.
    directions = (basis * triangle.diagonal(dim1=1, dim2=2).sign()[:, None]).mT
    return (directions * gaussian[1].norm(dim=2, keepdim=True)).flatten(0, 1)[:count]  # type: ignore[no-any-return]


class Favor(nn.Module):
    """Positive random features whose dot product estimates exp(q · k / sqrt(dim)), up to a factor for each query."""

    projection: Tensor

    def __init__(self, count: int, dim: int, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.register_buffer("projection", torch.empty(count, dim))
        self.redraw(generator)

    def redraw(self, generator: torch.Generator | None = None) -> None:
        count, dim = self.projection.shape
        # In place, so that compiled code and CUDA graphs see the new values without compiling again.
        self.projection.copy_(upload(orthogonal_features(count, dim, generator) * dim**-0.25, self.projection.device))

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        dtype, dim = q.dtype, q.shape[-1]
        queries = linear(q, self.projection).float()
        queries = queries - queries.detach().amax(-1, keepdim=True)
        # Keys get no such shift: a maximum over tokens would leak the future, and other documents.
        keys = linear(k, self.projection) - k.float().square().sum(-1, keepdim=True) * (dim**-0.5 / 2)
        return (queries.exp() + _FLOOR).to(dtype), (keys.clamp(max=_CEILING).exp() + _FLOOR).to(dtype)


class EluPlusOne(nn.Module):
    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return elu(q) + 1, elu(k) + 1


@torch.no_grad()
def favor_error(count: int, dim: int, score_spread: float, tokens: int = 512, draws: int = 8) -> float:
    """‖FAVOR+ − softmax‖ / ‖softmax‖ of attention's output, for Gaussian inputs whose scores have this spread."""
    generator, errors = torch.Generator().manual_seed(0), []
    for _ in range(draws):
        q, k, v = torch.randn(3, tokens, dim, generator=generator)
        q, k = q * score_spread**0.5, k * score_spread**0.5
        exact = (q @ k.T * dim**-0.5).softmax(-1) @ v
        query_features, key_features = Favor(count, dim, generator)(q, k)
        weights = query_features @ key_features.T
        errors.append((weights / weights.sum(-1, keepdim=True) @ v - exact).norm() / exact.norm())
    return float(torch.stack(errors).mean())


class Performer(Model):
    def __init__(self, settings: PerformerSettings, seq_len: int) -> None:
        super().__init__()
        self.settings = settings
        self.head_dim = settings.width // settings.heads
        pattern = Pattern(causal=settings.causal, score="linear")
        if settings.feature_map == "softmax":
            pattern = Pattern(causal=settings.causal, dropout=settings.dropout)
        qk_dim = settings.features if settings.feature_map == "favor" else self.head_dim
        self.problem = Problem(pattern, settings.heads, settings.heads, qk_dim, self.head_dim)

        self.vocabulary = Vocabulary(settings.vocab, settings.width)
        self.positions = nn.Embedding(seq_len, settings.width)
        self.blocks = Blocks(
            Block(SelfAttention(settings.width, self.problem, self._feature_map()), settings.dropout)
            for _ in range(settings.layers)
        )
        self.norm = nn.LayerNorm(settings.width)
        init_like_gpt2(self, settings.layers)
        self._seed = torch.initial_seed()  # ranks get seeds of their own later, and must redraw alike

    def _feature_map(self) -> nn.Module | None:
        if self.settings.feature_map == "favor":
            return Favor(self.settings.features, self.head_dim)
        return EluPlusOne() if self.settings.feature_map == "elu" else None

    def forward(
        self, input_ids: Tensor, positions: Tensor, labels: Tensor, plan: Plan, masked: Tensor | None = None
    ) -> Tensor:
        """The mean loss: on each token's successor if causal, as GPT-2's, and else on the `masked` ones, as T5's."""
        order = plan.order
        x = self.vocabulary(order.enter(input_ids)) + self.positions(order.enter(positions))
        x = self.norm(self.blocks(x, plan))
        if masked is None:
            return self.vocabulary.loss(x, order.enter(labels, fill=IGNORE))
        return self.vocabulary.loss(at_masked(order.leave(x), masked), labels)

    def before_step(self, step: int) -> None:
        if step and step % self.settings.redraw_interval == 0:
            generator = torch.Generator().manual_seed(self._seed + step)
            for module in self.modules():
                if isinstance(module, Favor):
                    module.redraw(generator)

    def notes(self) -> list[str]:
        if self.settings.feature_map != "favor":
            return []
        flat, sharp = (favor_error(self.settings.features, self.head_dim, spread) for spread in (0.25, 1.0))
        return [
            f"FAVOR+ with {self.settings.features} features is off from softmax attention's output by {flat:.0%} "
            f"where scores have a standard deviation of 0.25, and by {sharp:.0%} at 1."
        ]

    def flops(self, lengths: Lengths) -> int:
        settings = self.settings
        weights = matmul_weights(self.blocks)
        weights += round((1 if settings.causal else MASKED_SHARE) * settings.vocab * settings.width)
        if settings.feature_map == "favor":
            weights += settings.layers * 2 * settings.width * settings.features
        return 2 * weights * lengths.tokens + len(self.blocks) * forward_flops(self.problem, lengths)


build = Performer
