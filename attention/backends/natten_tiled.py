"""NATTEN's Hopper kernels, called on tokens that are put in tile order once for both passes.

Its public call does that anew for the backward pass, and works out the order on the host each time.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.layout.order import Gathered, gathered, upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Neighborhood

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    tile: Shape
    group_grid: Shape  # of one dilation group, padded to whole tiles
    order: Gathered
    padding: Tensor  # the flat indices of the slots without a token

    def enter(self, x: Tensor) -> Tensor:
        """[batch, tokens, ...] to [batch × dilation groups, slots, ...]"""
        return self.clear(self.order.enter(x))

    def clear(self, tiled: Tensor) -> Tensor:
        """The kernels expect zeros in padding slots, and do not write zeros there."""
        return tiled.flatten(0, 1).index_fill_(0, self.padding, 0).view(tiled.shape)


def _tiling(neighborhood: Neighborhood, tile: Shape, lengths: Lengths, device: torch.device) -> Tiling:
    from natten.token_permute import token_permute_operation

    numbers = torch.arange(1, lengths.slots + 1).view(-1, *neighborhood.grid, 1, 1)
    tiled, _, group_grid = token_permute_operation(numbers, tile, neighborhood.dilation, use_torch=True)
    sources = tiled.flatten(1) - 1
    padding = upload((sources.flatten() < 0).nonzero()[:, 0], device)
    return Tiling(tile, tuple(group_grid), gathered(sources, lengths, device), padding)


@dataclass(frozen=True)
class Launch:
    """All that the kernels take besides tensors."""

    neighborhood: Neighborhood
    scale: float
    schedule: int
    forward: tuple[Tiling, Tiling]  # of queries, and of keys and values
    backward: tuple[Tiling, Tiling]

    def run(self, name: str, tilings: tuple[Tiling, Tiling], *tensors: Tensor) -> Any:
        hood, (queries, keys) = self.neighborhood, tilings
        kernel = getattr(torch.ops.natten, f"hopper_na{len(hood.grid)}d_{name}")
        window = (hood.kernel, hood.stride, hood.dilation, hood.causal, self.scale)
        shapes = (queries.group_grid, keys.group_grid, hood.grid, queries.tile, keys.tile)
        schedule = [self.schedule] if name == "forward" else []
        return kernel(*tensors, *window, *shapes, *schedule)


def launch_for(
    neighborhood: Neighborhood, scale: float, schedule: int, tiles: list[Shape], lengths: Lengths, device: torch.device
) -> Launch:
    """`tiles` are those of queries and of keys, forward and then backward."""
    made = {tile: _tiling(neighborhood, tile, lengths, device) for tile in set(tiles)}
    q, kv, backward_q, backward_kv = (made[tile] for tile in tiles)
    return Launch(neighborhood, scale, schedule, (q, kv), (backward_q, backward_kv))


class TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, launch: Launch) -> Tensor:
        queries, keys = launch.forward
        q, k, v = queries.enter(q), keys.enter(k), keys.enter(v)
        out, lse = launch.run("forward", launch.forward, q, k, v)
        context.save_for_backward(q, k, v, queries.clear(out), queries.clear(lse))
        context.launch = launch
        return queries.order.leave(out)

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        launch: Launch = context.launch
        queries, keys = launch.backward
        q, k, v, out, lse = context.saved_tensors
        q, out, lse = (_retiled(x, launch.forward[0], queries) for x in (q, out, lse))
        k, v = (_retiled(x, launch.forward[1], keys) for x in (k, v))
        dq, dk, dv = launch.run("backward", launch.backward, q, k, v, out, queries.enter(d_out), lse)
        return queries.order.leave(dq), keys.order.leave(dk), keys.order.leave(dv), None


def _retiled(x: Tensor, old: Tiling, new: Tiling) -> Tensor:
    return x if old.tile == new.tile else new.enter(old.order.leave(x))
