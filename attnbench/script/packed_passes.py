"""Keeps the inputs of a script's first forward passes, and repeats a packed one to see whether its documents leak."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from attnbench.attention import compat
from attnbench.attention.intercept.autocast import autocast_dtype, autocast_to
from attnbench.attention.intercept.gradients import in_a_backward_pass, is_outside_training
from attnbench.data.packing import MARKS, Neighbours, neighbours_in
from attnbench.loop.ranks import Ranks
from attnbench.processes.worker import failure_of
from attnbench.source_lines import frames
from attnbench.verify.apart import apart_from_the_script
from attnbench.verify.leaks import UntestedError, leak_in_words, leaking_module, untested_note
from attnbench.workloads.model_state import unnoticed

_MOST_PASSES = 32
_WRAPPERS = (DistributedDataParallel, torch._dynamo.OptimizedModule, torch.jit.ScriptModule)


@dataclass(frozen=True)
class _Pass:
    """A call of the outermost module that is told of positions, masks or documents."""

    module: nn.Module
    by_position: list[str]
    inputs: dict[str, Any]  # by their names, also where they came by position
    batch: str | None  # the input that holds the tensors, if they came in a dict
    device: torch.device
    autocast_dtype: torch.dtype | None

    @property
    def tensors(self) -> Mapping[str, Any]:
        return self.inputs[self.batch] if self.batch else self.inputs

    def repeat(self, name: str, tokens: Tensor) -> None:
        tensors = {**self.tensors, name: tokens}
        named = self.inputs | {self.batch: tensors} if self.batch else tensors
        arguments = [named.pop(each) for each in self.by_position]
        autocast = autocast_to(self.device.type, self.autocast_dtype)
        with unnoticed(self.module), _as_in_training_without_noise(self.module), autocast:
            self.module(*arguments, **named)


class PackedPasses:
    def __init__(self) -> None:
        self.reads_tensors = True  # which waits for the device
        self._passes: list[_Pass] = []
        self._seen: set[tuple[int, int]] = set()  # each module's first pass before a backward pass is looked at
        self._names: dict[type, list[str]] = {}

    def add(self, device: torch.device, backward_passes: int) -> None:
        """Called in each attention call."""
        if len(self._passes) >= _MOST_PASSES or in_a_backward_pass() or is_outside_training():
            return
        for frame in reversed([x for x in frames() if x.f_code is nn.Module._call_impl.__code__]):
            module, arguments, named = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
            if (key := (backward_passes, id(module))) in self._seen:
                return
            # A wrapper does not know its inputs' names, and DDP's would talk to the other ranks.
            names = None if isinstance(module, _WRAPPERS) else self._names_of(module)[: len(arguments)]
            if names is not None and len(names) == len(arguments):
                inputs = dict(zip(names, arguments, strict=True)) | named
                if found := _pass_of(module, names, inputs, device):
                    self._seen.add(key)
                    self._passes += [found] if self._is_worth_keeping(found) else []
                    return

    def _names_of(self, module: nn.Module) -> list[str]:
        if type(module) not in self._names:
            parameters = inspect.signature(module.forward).parameters.values()
            self._names[type(module)] = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return self._names[type(module)]

    def _is_worth_keeping(self, one: _Pass) -> bool:
        """Images and activations take much memory, so of those only one pass is kept, which is known to be packed."""
        if all(_is_small(x) for x in tree_leaves((one.inputs, dict(one.tensors))) if isinstance(x, Tensor)):
            return True
        return (
            self.reads_tensors
            and not any(neighbours_in(x.tensors) for x in self._passes)
            and bool(neighbours_in(one.tensors))
        )

    def probe(self, ranks: Ranks) -> tuple[str | None, list[str]]:
        """Say how documents leak, and give notes if that could not be told."""
        packed = next(((x, pair) for x in self._passes if (pair := neighbours_in(x.tensors))), None)
        on_ranks = ranks.gather(packed is not None)
        if not packed or not all(on_ranks):  # a sharded model only runs on all ranks at once
            return None, [untested_note("only some ranks had a packed row")] if any(on_ranks) else []
        try:
            return apart_from_the_script(packed[0].device, lambda: _leak_in(*packed)), []
        except UntestedError as error:
            return None, [untested_note(str(error))]
        except Exception as error:  # the script has not failed, and can still be ranked
            failure = failure_of(error)
            return None, [untested_note(f"repeating a forward pass failed with {getattr(failure, 'cause', error)}")]


def _leak_in(one: _Pass, pair: Neighbours) -> str | None:
    def run(tokens: Tensor) -> None:
        one.repeat(pair.tokens, tokens)

    module = leaking_module(one.module, run, one.tensors[pair.tokens], pair, keeps_special_tokens=True)
    return module and leak_in_words(one.module, one.tensors, pair, module)


def _pass_of(module: nn.Module, names: list[str], inputs: dict[str, Any], device: torch.device) -> _Pass | None:
    batch = next((name for name, x in inputs.items() if isinstance(x, Mapping) and _has_a_mark(x)), None)
    if not batch and not _has_a_mark(inputs):
        return None
    dtype = autocast_dtype(device.type)
    with compat.without_dispatch_modes():
        kept = inputs | {batch: _kept(inputs[batch])} if batch else _kept(inputs)
    return _Pass(module, names, kept, batch, device, dtype)


def _has_a_mark(inputs: Mapping[Any, Any]) -> bool:
    return any(isinstance(inputs.get(name), Tensor) for name in MARKS)


def _is_small(x: Tensor) -> bool:
    return not x.is_floating_point() and x.ndim < 4


def _kept(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A loader may fill the same tensors again."""
    tensors = {name: x.clone() if _is_small(x) else x.detach() for name, x in inputs.items() if isinstance(x, Tensor)}
    return {**inputs, **tensors}


@contextmanager
def _as_in_training_without_noise(model: nn.Module) -> Iterator[None]:
    """In eval mode or without gradients a model may mask otherwise, as transformers' do once they keep a cache.

    `unnoticed` puts the modes back. No activation is kept, since no backward pass follows.
    """
    for module in model.modules():
        if isinstance(module, _DropoutNd | _BatchNorm):
            module.training = False
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x):
        yield
    for module in model.modules():
        if callable(reshard := getattr(module, "reshard", None)):  # FSDP keeps its root whole for a backward pass
            reshard()
