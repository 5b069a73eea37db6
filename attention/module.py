"""The module that models hold in place of a call to some library."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from attnbench.attention.backend import Plan
from attnbench.attention.intercept.router import Router
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.registry import get_backend


class Attention(nn.Module):
    """Computes `pattern` over [batch, tokens, heads, head_dim] with whichever backend is in use."""

    def __init__(self, pattern: Pattern, backend: str | Mapping[str, str] = "sdpa") -> None:
        super().__init__()
        self.pattern = pattern
        self.router = Router(get_backend(backend))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: Plan | None = None,
        *,
        lengths: Lengths | None = None,
        **operands: Tensor | None,
    ) -> Tensor:
        """`operands` are the tensors that the pattern announces, such as `bias`, `mask` and `sinks`.

        A model that plans for itself passes `plan` alone.
        """
        if plan is None:
            pattern = self.pattern if self.training else replace(self.pattern, dropout=0.0)
            if pattern.alibi and operands.get("alibi_slopes") is not None:
                pattern = replace(pattern, alibi="given")
            documents = self.router.documents if lengths is None else self.router.documents_of(lengths)
            return self.router.attend(q, k, v, pattern, documents=documents, **operands)
        if lengths is not None or any(x is not None for x in operands.values()):
            raise ValueError("a plan already holds its lengths, bias and mask")
        return plan.backend.call(q, k, v, self._in_this_mode(plan))

    def packed(self, qkv: Tensor, kv_heads: int, plan: Plan) -> Tensor:
        """As `forward` with a plan, for one projection with the heads of q, k and v side by side."""
        return plan.backend.call_packed(qkv, kv_heads, self._in_this_mode(plan))

    def _in_this_mode(self, plan: Plan) -> Plan:
        return replace(plan, dropout=0.0) if plan.dropout and not self.training else plan

    def extra_repr(self) -> str:
        return f"{self.pattern}, backend={self.router.backend.name}"


def connect(model: nn.Module, router: Router) -> bool:
    """Give every Attention module in `model` this router. False if there is none."""
    modules = [module for module in model.modules() if isinstance(module, Attention)]
    for module in modules:
        module.router = router
    return bool(modules)
