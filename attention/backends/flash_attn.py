"""FlashAttention 2."""

from torch import Tensor

from attnbench.attention.backend import Backend, Kernels, Library, Limits, Plan
from attnbench.attention.backends import varlen
from attnbench.attention.bypass import unredirected
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

FLASH_ATTN = Kernels("flash-attn", r"\bflash::flash_")
FLASH_ATTN_3 = Kernels("flash-attn 3", r"flash::.*(FlashAttn|enable_sm90)")


class FlashAttn(Backend):
    name = "flash_attn"
    summary = "FlashAttention 2: dense, window and varlen calls"
    library = Library(
        "flash-attn",
        "flash_attn",
        "pip install flash-attn --no-build-isolation",
        "PyPI has only its source, which can take hours to build. "
        "A build for another torch fails with an undefined symbol.",
    )
    limits = Limits(
        {"cuda": {"causal", "window", "padded", "packed", "dropout", "gqa", "cross", "padded_keys"}},
        half_on_cuda=True,
        max_head_dim=256,
        equal_head_dims=True,
        capability=(8, 0),
    )
    kernels = (FLASH_ATTN,)

    def refuse(self, problem: Problem) -> list[str]:
        if problem.cross and problem.features & {"causal", "window"}:
            return ["with unequal lengths it aligns its mask to the last query, and this pattern to the first"]
        return []

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return varlen.unpad(lengths, problem.device)

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return plan if lengths.of_keys.batching == "fixed" else varlen.planned(plan, lengths, problem.device)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from flash_attn import flash_attn_func, flash_attn_varlen_func

        reach = plan.window - 1 if plan.window else -1
        options = (plan.dropout, plan.scale, plan.causal, (reach, reach))
        if plan.cu_seqlens is None:
            return unredirected(flash_attn_func)(q, k, v, *options)
        flat = (x.flatten(0, 1) for x in (q, k, v))
        return unredirected(flash_attn_varlen_func)(*flat, *plan.varlen_arguments, *options).view(q.shape)


BACKENDS = [FlashAttn()]
