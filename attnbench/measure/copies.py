"""Finds where a backend copies q, k or v only to lay them out in another way."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from attnbench.attention.backend import Backend
from attnbench.attention.check.bench import Bench, operator
from attnbench.measure.source_lines import calling_line
from attnbench.results.record import Copy
from attnbench.training.operator import operator_inputs
from attnbench.training.subject import Site


class _Copies(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages = {x.untyped_storage().data_ptr() for x in inputs}
        self.sizes = {x.numel() for x in inputs}
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source = args[0] if func is torch.ops.aten.clone.default else None
        if (
            type(source) is Tensor
            and source.numel() in self.sizes
            and source.untyped_storage().data_ptr() in self.storages
        ):
            self.calls[where := calling_line()] += 1
            self.bytes[where] += source.nbytes
        return func(*args, **(kwargs or {}))


def layout_copies(backend: Backend, sites: list[Site]) -> list[Copy]:
    """In one forward pass of the model."""
    copies: dict[str, Copy] = {}
    for site in sites:
        bench = Bench(backend, site.problem, site.lengths, site.strides)
        arguments, _ = operator_inputs(bench, reordered=True)
        operator(**arguments)  # anything that it compiles, it should compile undisturbed
        with _Copies([arguments[name] for name in "qkv"]) as mode:
            operator(**arguments)
        for where, count in mode.calls.items():
            copy = copies.setdefault(where, Copy(where=where, count=0, bytes=0))
            copy.count += site.calls * count
            copy.bytes += site.calls * mode.bytes[where]
    return list(copies.values())
