"""Is the profile's share of attention the time that a step saves without attention?

python benchmarks/attention_share.py RUN_FOLDER [BACKEND ...]

A step that waits for the host saves less than its kernels' time, so use a batch that keeps the GPU busy.
"""

import sys
from typing import Any

from bare_loop import cells_of, in_a_new_process
from torch import Tensor
from torch.autograd import Function

from attnbench.attention import Plan, register


class Trivial(Function):
    """A new tensor, and gradients for q, k and v. Adding the three up would be work that hides some of the saving."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return v.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return gradient, gradient, gradient


@register("trivial", supports={"causal"})
def trivial(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    return Trivial.apply(q, k, v)


def main(folder: str, *backends: str) -> None:
    without: dict[str, float] = {}
    for cell, device in cells_of(folder, backends):
        mode = cell.config.compile.mode
        if mode not in without:
            stripped = cell.model_copy(update={"config": cell.config.model_copy(update={"attention": "trivial"})})
            without[mode] = in_a_new_process(stripped, device)[0]
        assert cell.metrics
        assert cell.profile
        saved = 1 - cell.metrics.it_per_s / without[mode]
        share = cell.profile.attention_share
        assert share is not None
        difference = f"{100 * (share - saved):+.1f} points"
        waits = ", but it waits for the host" if any(each.kind == "launch_bound" for each in cell.findings) else ""
        print(f"{cell.config.attention}, {mode}: profile {share:.1%}, saved {saved:.1%} ({difference}){waits}")


if __name__ == "__main__":
    main(*sys.argv[1:])
