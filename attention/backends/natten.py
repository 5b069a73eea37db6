"""NATTEN's fused neighborhood attention."""

from collections.abc import Set

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Library, Limits, UnavailableError
from attnbench.attention.plan import Plan
from attnbench.attention.problem import Problem

_INSTALL = "pip install natten (it compiles its kernels; natten.org lists built wheels)"
_FEATURES = {"cuda": {"neighborhood", "gqa"}}


class Natten(Backend):
    library = Library("natten", "natten", _INSTALL)

    def __init__(self, name: str, summary: str, kernel: str | None, limits: Limits, runs: Set[str] | None) -> None:
        self.name, self.summary, self.kernel, self.limits, self.runs = name, summary, kernel, limits, runs

    def load(self) -> None:
        super().load()
        import natten

        # It would quietly use FlexAttention.
        if not natten.HAS_LIBNATTEN:
            raise UnavailableError("broken", f"natten has no kernels for torch {torch.__version__}: {_INSTALL}")

    def refuse(self, problem: Problem) -> list[str]:
        neighborhood = problem.pattern.neighborhood
        assert neighborhood
        reasons = []
        if min(neighborhood.kernel) < 2:
            reasons.append("its kernel must be at least 2 on every axis")
        if neighborhood.kernel == neighborhood.grid and (len(neighborhood.grid) == 1 or not any(neighborhood.causal)):
            reasons.append("it would hand a kernel that covers the grid to dense attention; use `kernel_size: full`")
        if self.kernel == "hopper-fna" and torch.cuda.get_device_capability(problem.device) != (9, 0):
            reasons.append("it needs a Hopper card (H100, H200)")
        if self.kernel == "hopper-fna" and problem.qk_dim not in (32, 64, 128):
            reasons.append("its head size must be 32, 64 or 128")
        return reasons

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from natten import na1d, na2d, na3d

        neighborhood = plan.pattern.neighborhood
        assert neighborhood is not None  # torch 2.11 cannot trace its truth value
        output: Tensor = (na1d, na2d, na3d)[len(neighborhood.grid) - 1](
            *(x.unflatten(1, neighborhood.grid) for x in (q, k, v)),
            kernel_size=neighborhood.kernel,
            stride=neighborhood.stride,
            dilation=neighborhood.dilation,
            is_causal=neighborhood.causal,
            scale=plan.scale,
            backend=self.kernel,
        )
        return output.flatten(1, -3)


_ANY_CARD = Limits(_FEATURES, only="neighborhood", head_dim_multiple=8)
_HOPPER = Limits(_FEATURES, only="neighborhood", half_on_cuda=True, equal_head_dims=True, capability=(9, 0))

BACKENDS = [
    Natten("natten", "the kernel that NATTEN picks by itself", None, _ANY_CARD, {"NATTEN cutlass", "NATTEN hopper"}),
    Natten("natten_cutlass", "NATTEN's kernel for any card", "cutlass-fna", _ANY_CARD, {"NATTEN cutlass"}),
    Natten("natten_hopper", "NATTEN's kernel for Hopper", "hopper-fna", _HOPPER, {"NATTEN hopper"}),
]
