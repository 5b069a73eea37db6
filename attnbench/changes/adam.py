"""Stands in for the function that torch's Adam and AdamW call with their tensors.

The optimizer itself is not touched. Its groups and its state stay as the script made them, and so do its checkpoints.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from attnbench.attention.backend import UnavailableError

_MODULE: Any = sys.modules["torch.optim.adam"]  # the package hides it
_as_written = _MODULE.adam
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
UNREACHED_ADAM = "the script compiles its optimizer's step, or makes it without torch's own function"
_SETTINGS_OF_THE_KERNEL = ("amsgrad", "lr", "beta1", "beta2", "weight_decay", "eps", "maximize")
_OF_AN_UPDATE = 1e-3


class _CountsOfAGroup:
    def __init__(self, steps: list[Tensor], device: torch.device) -> None:
        if any(x.element_size() < torch.float32.itemsize for x in steps):
            raise UnavailableError("unsupported", "fused Adam counts its steps in fp32, and the script in fewer bits")
        self._addresses = list(map(Tensor.data_ptr, steps))
        # Through their memory, the script's counts are read and raised six times as quickly as through torch.
        self._scripts = [x.numpy().reshape(1).data for x in steps]
        self._expected = [x[0] for x in self._scripts]
        with torch.inference_mode(False):  # they outlast the script's mode
            on_the_host = torch.tensor(self._expected, dtype=torch.float32, device="cpu")
            self.copies = list(on_the_host.to(device, non_blocking=True).unbind())

    def agree_with(self, steps: list[Tensor]) -> bool:
        return list(map(Tensor.data_ptr, steps)) == self._addresses and [x[0] for x in self._scripts] == self._expected

    def raise_the_scripts(self) -> None:
        for count in self._scripts:
            count[0] += 1
        self._expected = [count + 1 for count in self._expected]


class CountsOfSteps:
    """The fused kernel wants them on its device, and the script keeps them on the host.

    A copy in each update would slow a small model down. So a group's copies count along, and are made anew only
    if the script's differ from them, as after it has loaded a checkpoint.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[int, torch.device], _CountsOfAGroup] = {}

    @contextmanager
    def for_an_update(self, weights: list[Tensor], steps: list[Tensor]) -> Iterator[list[Tensor]]:
        """The update must add one to each copy, as torch's does. The script's own counts then follow."""
        group = id(weights[0]), weights[0].device
        counts = self._kept.pop(group, None)
        if not counts or not counts.agree_with(steps):
            counts = _CountsOfAGroup(steps, weights[0].device)
        yield counts.copies
        counts.raise_the_scripts()
        self._kept[group] = counts


class _Adam:
    def __init__(self) -> None:
        self._counts = CountsOfSteps()
        self.calls = 0
        self.on_refusal: Callable[[str], object] = lambda reason: None
        self._fused = False
        self._accepted: set[tuple[int, int]] = set()

    def redirect(self, *, fused: bool) -> None:
        self._fused, _MODULE.adam = fused, self._update

    def restore(self) -> None:
        _MODULE.adam = _as_written

    @contextmanager
    def comparing(self, *, fused: bool) -> Iterator[list[float]]:
        """Meanwhile the script makes its own updates. List the errors that the other kind would have, as shares."""
        errors: list[float] = []

        def update(*tensors: list[Tensor], **settings: Any) -> None:
            errors.extend(self._error([x[n : n + 1] for x in tensors], settings) for n in range(len(tensors[0])))
            _as_written(*tensors, **settings)

        self._fused, _MODULE.adam = fused, update
        try:
            yield errors
        finally:
            self.restore()

    def _update(self, *tensors: list[Tensor], **settings: Any) -> None:
        """`tensors` are the weights, their gradients, three kinds of moment, and the counts of steps."""
        if torch.compiler.is_compiling() or not tensors[0]:
            _as_written(*tensors, **settings)
            return
        self.calls += 1
        try:
            if self._fused:
                self._look_at_the_group(tensors, settings)
            self._changed(tensors, settings)
        except UnavailableError as error:
            self.on_refusal(str(error))
            raise

    def _look_at_the_group(self, tensors: tuple[list[Tensor], ...], settings: dict[str, Any]) -> None:
        """A script can change a layout at any time, and the CPU's kernel would then mix up the elements."""
        group = id(tensors[0][0]), len(tensors[0])
        if group not in self._accepted or not all(map(Tensor.is_contiguous, chain(*tensors[:4]))):
            _require_fusable(tensors, settings)
            self._accepted.add(group)

    def _changed(self, tensors: Any, settings: dict[str, Any]) -> None:
        *others, steps = tensors
        if not self._fused:
            if settings["grad_scale"] is not None or settings["found_inf"] is not None:
                raise UnavailableError("unsupported", "its GradScaler leaves unscaling to the fused optimizer")
            # Unfused, it would read each count of steps from the device.
            capturable = settings["capturable"] or steps[0].is_cuda
            _as_written(*tensors, **settings | {"fused": None, "capturable": capturable})
        elif not steps[0].is_cpu or settings["fused"]:
            _as_written(*tensors, **settings | {"fused": True, "foreach": False})
        else:
            with self._counts.for_an_update(others[0], steps) as copies:
                _update_fused(others, copies, settings)

    def _error(self, tensors: list[list[Tensor]], settings: dict[str, Any]) -> float:
        """Make one weight's update both ways, on copies."""
        ours, theirs = ([[x.clone() for x in each] for each in tensors] for _ in range(2))
        self._changed(ours, settings)
        _as_written(*theirs, **settings)
        before, after = tensors[0][0].float(), theirs[0][0].float()
        rounding = 2 * torch.finfo(tensors[0][0].dtype).eps * after.norm()
        error = float((ours[0][0].float() - after).norm())
        allowed = float(_OF_AN_UPDATE * (after - before).norm() + rounding)
        return 0.0 if not error else error / allowed if allowed and math.isfinite(error) else math.inf


def _update_fused(tensors: list[list[Tensor]], counts: list[Tensor], settings: dict[str, Any]) -> None:
    """Where it can, this spares the host what torch does first: sorting by dtype, and adding to each count."""
    if len({x.dtype for x in tensors[0]}) > 1 or any(isinstance(value, Tensor) for value in settings.values()):
        _as_written(*tensors, counts, **settings | {"fused": True, "foreach": False})
        return
    assert counts[0]._base is not None
    counts[0]._base.add_(1)  # all are views of one tensor
    kernel: Any = torch._fused_adamw_ if settings["decoupled_weight_decay"] else torch._fused_adam_
    kernel(*tensors, counts, **{name: settings[name] for name in _SETTINGS_OF_THE_KERNEL})


def _require_fusable(tensors: tuple[list[Tensor], ...], settings: dict[str, Any]) -> None:
    if settings["has_complex"] or settings["differentiable"]:
        raise UnavailableError("unsupported", "fused Adam takes no complex weights, and cannot be differentiated")
    if len({x.device for x in tensors[0]}) > 1:
        raise UnavailableError("unsupported", "one of the optimizer's groups has weights on several devices")
    for together in zip(*tensors[:4], strict=True):
        are_alike = any(all(x.is_contiguous(memory_format=layout) for x in together) for layout in _LAYOUTS)
        if not are_alike and type(together[0]) in (Tensor, nn.Parameter):
            raise UnavailableError("unsupported", "fused Adam needs each weight to lie in memory as its gradient does")


ADAM = _Adam()
