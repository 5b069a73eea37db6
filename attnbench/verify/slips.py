"""Slips in the user's own attention calls. The check cannot see them, since every backend computes the call as written.

Only what is all but certain counts. So what looks like a slip is dropped if another call of the same line explains it.
"""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from attnbench.attention import compat
from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.gradients import in_a_backward_pass, is_outside_training
from attnbench.attention.intercept.mask_reading import HIDDEN
from attnbench.attention.intercept.router import Router
from attnbench.attention.pattern import Pattern
from attnbench.source_lines import frames, is_inside_compiled_code, is_ours, is_plumbing, is_the_users
from attnbench.verify.block_lists import lists_matter
from attnbench.workloads.base import AsIs

_MASKS_OF_A_LINE = 64  # with gradients, and as many without: an evaluation can have thousands of batches
_FEWEST_TOKENS = 4  # smaller masks look like anything

_DROPOUT = (
    "attention has dropout although its module is in eval mode, so evaluations are noisy. The function does not know "
    "the mode: pass a dropout of 0 unless `self.training`"
)
_ZEROS_AND_ONES = (
    "a float mask has 0 and 1 for the keys. It is added to the scores, so neither hides one. Pass it as a boolean "
    "mask, or with -inf for the hidden keys"
)
_ONLY_THE_FUTURE = (
    "the mask lets each query see only later keys, so it is a causal mask the wrong way round. True means `may attend` "
    "in scaled_dot_product_attention, and `hidden` in nn.MultiheadAttention"
)
_ONLY_THE_PADDING = (
    "the mask shows only the ends of the rows, and nothing of the longest, so it is a padding mask the wrong way "
    "round. True means `may attend` in scaled_dot_product_attention, and `hidden` in nn.MultiheadAttention"
)
_CAUSAL_FROM_THE_START = (
    "`is_causal` meets fewer queries than keys. It lines the first query up with the first key, so no query sees the "
    "latest keys. After a cache or a memory, pass `causal_lower_right` as the mask"
)


class _ReadError(Exception):
    """Ends a route at its router, with q, k, the pattern and the operands."""


class AsGiven(AsIs):
    """A router with this backend gets each mask as the caller gave it."""

    takes_block_masks = True


class _Reading(Router):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, **operands: Any) -> Tensor:
        raise _ReadError(q, k, pattern, operands)

    def attend_between(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, *_: Any, **operands: Any) -> Tensor:
        raise _ReadError(q, k, pattern, {})


class Slips:
    def __init__(self) -> None:
        self.reads_masks = True  # which waits for the device
        self._router = _Reading(AsGiven())
        self._suspected: dict[tuple[str, str], None] = {}  # lines and slips, in the order of their calls
        self._explained: set[tuple[str, str]] = set()
        self._masks_read: Counter[tuple[str, bool]] = Counter()
        self._cache_sizes: defaultdict[str, set[int]] = defaultdict(set)
        self._with_block_lists: dict[str, bool] = {}  # lines at which those matter, and whether each is compiled

    def found(self) -> list[str]:
        return [f"at {where}, {slip}" for where, slip in self._suspected if (where, slip) not in self._explained]

    @property
    def keeps_dropout_on(self) -> bool:
        return any(slip == _DROPOUT for _, slip in self._suspected)

    def lines_that_ignore_block_lists(self, *, compiles_kernels: bool) -> list[str]:
        """Only Inductor makes the kernel that reads the lists."""
        return [where for where, compiled in self._with_block_lists.items() if not (compiled and compiles_kernels)]

    def add(self, route: Route, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Look at a library's call. One that no backend can be given says nothing here, and its rows say why."""
        try:
            route(self._router, *arguments, **named)
        except UnavailableError:
            pass
        except _ReadError as read:
            self.look_at(*read.args)

    def look_at(self, q: Tensor, k: Tensor, pattern: Pattern, operands: dict[str, Any]) -> None:
        """q and k are [rows, tokens, heads, head_dim]."""
        (rows, queries, heads, _), keys = q.shape, k.shape[1]
        # By the time that checkpointing repeats a call, the script may have changed the mode.
        if pattern.dropout and not in_a_backward_pass() and _is_in_eval_mode():
            self._suspected[_line(), _DROPOUT] = None
        if pattern.causal and queries < keys:
            self._look_at_a_cache(queries, keys)
        masks = [x for name in ("mask", "bias") if (x := operands.get(name)) is not None]
        if not (masks and self.reads_masks):
            return
        where = _line()
        if any(isinstance(x, Tensor) and x.requires_grad for x in masks):  # a trained bias can start as anything
            self._explained.add((where, _ZEROS_AND_ONES))
        self._masks_read[key := (where, torch.is_grad_enabled())] += 1
        with torch.no_grad(), compat.without_dispatch_modes():
            for mask in masks if self._masks_read[key] <= _MASKS_OF_A_LINE else ():
                if not isinstance(mask, BlockMask):
                    self._look_at_a_tensor(where, _without_repeats(mask), queries == keys >= _FEWEST_TOKENS)
                elif lists_matter(mask, (rows, heads, queries, keys)):
                    compiled = is_inside_compiled_code()
                    self._with_block_lists[where] = compiled and self._with_block_lists.get(where, True)

    def _look_at_a_cache(self, queries: int, keys: int) -> None:
        """A prompt may fill the start of a cache of fixed size. That is not trained on, and the size stays."""
        where = _line()
        if queries == 1:
            self._cache_sizes[where].add(keys)
        if not is_outside_training() or len(self._cache_sizes[where]) > 1:
            self._suspected[where, _CAUSAL_FROM_THE_START] = None

    def _look_at_a_tensor(self, where: str, mask: Tensor, is_square: bool) -> None:
        """The mask broadcasts to [rows, heads, queries, keys]."""
        seen = mask if mask.dtype == torch.bool else mask > HIDDEN
        if mask.dtype != torch.bool:
            zeros, ones = mask == 0, mask == 1
            if not (zeros | ones | ~seen).all():
                self._explained.add((where, _ZEROS_AND_ONES))
            elif zeros.any() and ones.any():
                self._suspected[where, _ZEROS_AND_ONES] = None
        if not is_square or seen.shape[-1] == 1:
            return
        if seen.shape[-2] > 1 and (seen == seen.new_ones(seen.shape[-2:]).triu(1)).flatten(-2).all(-1).any():
            self._suspected[where, _ONLY_THE_FUTURE] = None
        elif seen[..., 0].any():  # so a row's first token is not always hidden
            self._explained.add((where, _ONLY_THE_PADDING))
        elif _shows_only_ends(seen):
            self._suspected[where, _ONLY_THE_PADDING] = None
        else:
            self._explained.add((where, _ONLY_THE_PADDING))


def _shows_only_ends(seen: Tensor) -> bool:
    """Sound padding on the left also shows only ends, but then every row has a token."""
    is_by_key = (seen == seen[..., :1, :]).all()
    return bool(is_by_key and (seen[..., 1:] >= seen[..., :-1]).all() and not seen[..., -1].all())


def _without_repeats(mask: Tensor) -> Tensor:
    """Leave out what is only expanded, but for the keys."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])]


def _is_in_eval_mode() -> bool:
    """Whether the innermost running module is. Gradients that are off say nothing, since a teacher may want dropout."""
    owners = (x.f_locals.get("self") for x in frames() if "self" in x.f_code.co_varnames[:1])
    return next((not owner.training for owner in owners if isinstance(owner, nn.Module)), False)


def _line() -> str:
    """Name the calling line. If that is in an installed package, also name the user's line that led there."""
    places = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
    lines = [(f"{Path(file).name}:{n}", file) for file, n in places if not is_plumbing(file) and not is_ours(file)]
    own = next((line for line, file in lines if is_the_users(file)), None)
    innermost = lines[0][0] if lines else "an unknown line"
    return innermost if own in (None, innermost) else f"{own} (through {innermost})"
