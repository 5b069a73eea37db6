"""What a call returns beside its output, such as `lse`. No backend computes that, and most callers never read it."""

from typing import Any, NoReturn, Self

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.lazy_tensor import LazyTensor
from attnbench.attention.intercept.router import Router


class NotComputed(LazyTensor):
    """It can be cast, stored and passed on, as transformers does. Any other use is refused."""

    def __init__(self, router: Router, name: str, library: str) -> None:
        self._router, self._name, self._library = router, name, library

    def tensor(self) -> NoReturn:
        reason = f"the model uses the `{self._name}` of {self._library}, which no backend returns"
        self._router.stop(UnavailableError("unsupported", reason))

    def to(self, *arguments: Any, **named: Any) -> Self:
        return self

    float = detach = contiguous = to
