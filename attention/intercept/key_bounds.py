"""A varlen call brings `cu_seqlens` for its queries and for its keys. A backend only gets it if they agree."""

from weakref import ref

import torch
from torch import Tensor

from attnbench.attention.backend import UnavailableError

_REASON = "the model's varlen call has other cu_seqlens for the keys than for the queries, which no backend is given"
_agreed: list[tuple[ref[Tensor], int]] = []  # the latest pair on a GPU, with how often each had been written to


def require_the_same_bounds(q: Tensor, k: Tensor, of_queries: Tensor, of_keys: Tensor) -> None:
    if q.shape[1] != k.shape[1] or of_queries.shape != of_keys.shape:
        raise UnavailableError("unsupported", _REASON)
    if of_queries is of_keys:
        return
    if torch.compiler.is_compiling():  # a graph cannot wait for the answer
        torch._assert_async((of_queries == of_keys).all(), _REASON)
    elif not _are_equal(of_queries, of_keys):
        raise UnavailableError("unsupported", _REASON)


def _are_equal(*pair: Tensor) -> bool:
    """Waits for a GPU once a forward pass, where all layers share the two tensors."""
    if not pair[0].is_cuda or any(x.is_inference() for x in pair):  # writes to these may go uncounted
        return torch.equal(*pair)
    if _agreed and all(known() is x and writes == x._version for (known, writes), x in zip(_agreed, pair, strict=True)):
        return True
    _agreed[:] = [(ref(x), x._version) for x in pair] if torch.equal(*pair) else []
    return bool(_agreed)
