"""Finds attention that is written out, in code that runs as it is, and proves each reading against its result.

    with (search := Search()):
        loss = model(batch)
    swap_at(search.places())

`attention/intercept/written_out/` says what happens at those places afterwards.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from attnbench.attention import compat
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.check.tolerance import OUTPUT_FACTOR, epsilon, row_error
from attnbench.attention.intercept.dispatch import dispatch
from attnbench.attention.intercept.gradients import in_a_backward_pass, is_outside_training
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out import call, places
from attnbench.attention.intercept.written_out.chain import STEPS, NotAttentionError
from attnbench.attention.intercept.written_out.follower import METADATA, Family, Follower, Operation
from attnbench.attention.intercept.written_out.fusing import Fused, fused
from attnbench.attention.intercept.written_out.products import PRODUCTS, product_of
from attnbench.attention.intercept.written_out.rewriting import PLACES, Place, Position, can_rewrite
from attnbench.results.record import WrittenOut
from attnbench.source_lines import calling_line, frames
from attnbench.workloads.written_out_edit import Edit, Named, Settings, edit_for, operands_at

_PASSING_ON = (torch.overrides.__file__, torch.functional.__file__, torch._tensor.__file__, compat.DEVICE_MODE_FILE)
_KEEPING_THE_LAYOUT = frozenset({"transpose", "permute", "swapaxes", "swapdims", "movedim", "mT"})
_TAKING_ANY_LAYOUT = frozenset({"contiguous", "reshape", "flatten"})
_PRODUCTS_OF_A_FROZEN_MODEL = 500  # more in a row without gradients are sampling, which only repeats the same lines


@dataclass
class _Site:
    """What has been seen at one first product."""

    lines: set[str] = field(default_factory=set)  # of the user's code, from which it was reached
    others: set[Position] = field(default_factory=set)  # its second products
    partners: set[Position] = field(default_factory=set)  # first products that are added to it
    fused: int = 0
    read_later: int = 0
    masks_are_causal: list[bool] = field(default_factory=list)
    takes_any_layout: bool = True
    proved: set[Hashable] = field(default_factory=set)
    why_not: str | None = None  # for the first call that could not be fused
    why_never: str | None = None
    edit: Edit | None = None
    settings: set[Settings] = field(default_factory=set)  # of its fused calls

    @property
    def has_its_edit(self) -> bool:
        """A trained call shows the layout best, since sampling may have a single row and token."""
        return any(call.is_trained for call in self.settings) or (bool(self.edit) and is_outside_training())


@dataclass
class _Origin:
    """One call at a site."""

    position: Position
    versions: list[tuple[Tensor, int]] = field(default_factory=list)
    operands: list[Named] = field(default_factory=list)  # until the site has its edit
    is_fused: bool = False
    has_dropout: bool = False


class Search(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._follower, self._sites = Follower(), defaultdict[Position, _Site](_Site)
        self._without_dropout: Any = WeakIdKeyDictionary()
        self._outputs: Any = WeakIdKeyDictionary()  # of second products, and their views; each has its site
        self._codes: dict[Position, CodeType] = {}
        self._untrained_products = 0  # in a row

    def __enter__(self) -> "Search":
        places.STATE.keeps_own_lines = True
        return super().__enter__()  # type: ignore[no-any-return,no-untyped-call]

    def __exit__(self, *error: object) -> None:
        places.STATE.keeps_own_lines = False
        compat.remove_function_mode(self)

    def places(self) -> list[Place]:
        """Those that can be swapped. Call this between two steps."""
        found: dict[Position, Place] = {}
        for position, site in self._sites.items():
            if self._why_left(position) is None:
                causal = bool(site.masks_are_causal) and all(site.masks_are_causal)
                found |= {other: Place(other) for other in site.others if other not in found}
                found |= {x: Place(x, True, causal, site.takes_any_layout) for x in (position, *site.partners)}
        return list(found.values())

    def edits(self) -> list[WrittenOut]:
        swapped = (site for position, site in self._sites.items() if not self._why_left(position))
        return [site.edit.for_all_of(site.settings) for site in swapped if site.edit]

    def reasons(self) -> dict[str, str]:
        """Say for each line with a product why its attention stays as it is."""
        left = ((site, self._why_left(position)) for position, site in self._sites.items())
        return {line: why for site, why in left if why for line in site.lines}

    def _why_left(self, position: Position) -> str | None:
        site = self._sites[position]
        if site.why_never or not site.fused:
            return site.why_never or site.why_not or "its weights meet no values"
        if 2 * site.read_later > site.fused:
            return site.why_not
        running = {frame.f_code for frame in frames()}
        for each in (position, *site.others, *site.partners):
            if (code := self._codes[each]) in running or code.co_name == "<module>":
                return "it stands in the training loop itself. Move it into a function"
            if not can_rewrite(each, code):
                return "its source is not at hand"
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # flex_attention traces itself, also where compiling is off
            return function(*args, **(kwargs or {}))
        if torch.is_grad_enabled():
            self._untrained_products = 0
        elif self._untrained_products > _PRODUCTS_OF_A_FROZEN_MODEL:
            return function(*args, **(kwargs or {}))
        operation = Operation.of(function, tuple(args), kwargs or {})
        if operation.name == "multi_head_attention_forward":
            return self._look_into(operation)
        if operation.name in METADATA or in_a_backward_pass() or compat.inside_torch_func():
            return function(*operation.arguments, **operation.named)
        families = self._follower.families_in(operation)
        if not families and operation.name not in PRODUCTS and not self._outputs:
            return function(*operation.arguments, **operation.named)
        with _unnoticed():
            undropped = self._before_dropout(function, operation) if families else None
        result = function(*operation.arguments, **operation.named)
        with _unnoticed(torch.is_grad_enabled()):
            self._follow_output(operation, result)
            if families:
                self._follow(families, operation, operation.result_from(result), undropped)
            elif operation.name in PRODUCTS:
                self._begin(operation, result)
        return result

    def _look_into(self, operation: Operation) -> Any:
        """torch hands a mode that function whole, and switches the mode off inside."""
        whole = functional.multi_head_attention_forward
        names = whole.__globals__ | {"has_torch_function": lambda tensors: False}
        with _pushed(self):
            return FunctionType(whole.__code__, names, None, whole.__defaults__)(
                *operation.arguments, **operation.named
            )

    def _position(self) -> Position:
        return self._position_and_frame()[0]

    def _position_and_frame(self) -> tuple[Position, FrameType]:
        callers = (frame for frame in frames() if frame.f_code.co_filename not in (__file__, *_PASSING_ON))
        frame = next(callers)
        position: Position
        if frame.f_code is places.product.__code__:  # an earlier search has rewritten it
            position, frame = PLACES[frame.f_locals["number"]].position, next(callers)
        else:
            position = Position.running_in(frame)
        self._codes[position] = frame.f_code
        return position, frame

    def _begin(self, operation: Operation, result: Any) -> None:
        product = product_of(*operation[:3])
        # A factor with two axes is a layer's weight.
        if product and min(product.left.tensor.ndim, product.right.tensor.ndim) > 2 and type(result) is Tensor:
            if any(frame.f_code is dispatch.__code__ for frame in frames()):  # a library's, or a backend's
                return
            family = self._follower.begin(product, result, origin := _Origin(self._position()))
            (site := self._sites[origin.position]).lines.add(calling_line())
            origin.operands = [] if site.has_its_edit or site.why_not else operands_at(origin.position, operation)
            self._note_versions(family, operation)
            self._untrained_products += is_outside_training()

    def _note_versions(self, family: Family, operation: Operation) -> None:
        others = (x for x in operation.tensors() if x not in self._follower.known and not x.is_inference())
        family.origin.versions += [] if is_outside_training() else [(x, x._version) for x in others]

    def _before_dropout(self, function: Callable[..., Any], operation: Operation) -> Any:
        """The operation's result if dropout had kept all weights, where that differs from the real one."""
        if operation.name == "dropout" and operation.arguments:
            return self._without_dropout.get(operation.arguments[0], operation.arguments[0]).clone()
        if not any(x in self._without_dropout for x in operation.tensors()) or operation.name not in {
            *STEPS,
            *PRODUCTS,
        }:
            return None
        given = (operation.arguments, operation.named)
        arguments, named = tree_map_only(Tensor, lambda x: self._without_dropout.get(x, x), given)
        return function(*arguments, **named)

    def _follow(self, families: list[Family], operation: Operation, result: Any, undropped: Any) -> None:
        for origin in (family.origin for family in families):
            if not origin.is_fused and any(x._version != version for x, version in origin.versions):
                self._sites[origin.position].why_never = "q, k or a mask is changed in place between the products"
        try:
            if operation.name in PRODUCTS:
                self._attend(operation, result, result if undropped is None else undropped)
                return
            self._follower.follow(operation, result)
            self._note_versions(self._follower.known[result].family, operation)
            if undropped is not None:
                self._without_dropout[result] = undropped
        except NotAttentionError as error:
            for family in families:
                self._note_reading(family, f"{error} at {calling_line()}", operation)
            if operation.name in PRODUCTS:
                self._begin(operation, result)
        finally:
            self._forget_the_undropped([x for x in families if x.origin.is_fused or x.is_read])

    def _forget_the_undropped(self, families: list[Family]) -> None:
        """The backward pass keeps each layer's weights. With a copy of each, a model that just fits would not."""
        for weights in [x for x in self._without_dropout if self._follower.known[x].family in families]:
            del self._without_dropout[weights]

    def _note_reading(self, family: Family, why: str, operation: Operation) -> None:
        origin, site = family.origin, self._sites[family.origin.position]
        if not family.is_read:
            site.why_not = site.why_not or why
            site.read_later += origin.is_fused and family.has_gradients
        # Weights that are computed afterwards would have other draws than the output, and get no gradient from it.
        needs_the_very_weights = operation.name in ("register_hook", "retain_grad") or origin.has_dropout
        if origin.is_fused and family.has_gradients and needs_the_very_weights:
            site.why_never = why
        family.is_read = True

    def _attend(self, operation: Operation, result: Tensor, undropped: Tensor) -> None:
        reading = self._follower.reading(operation)
        origin, site = reading.family.origin, self._sites[reading.family.origin.position]
        if origin.has_dropout:  # each fused call would draw its own
            site.why_never = "its weights go into two products after their dropout"
            return
        with torch.no_grad(), torch.autocast(result.device.type, enabled=False):
            found = fused(reading, result.dtype)
            form = (*map(type, reading.chain.terms), len(reading.chain.views), found.arguments.causal)
            if form not in site.proved and not _agrees(found, undropped):
                site.why_never = "the fused formula does not give its result"
        site.proved.add(form)
        site.masks_are_causal += [found.arguments.causal] if found.square_mask is not None else []
        site.others.add((second := self._position_and_frame())[0])
        if not site.has_its_edit:
            site.edit = edit_for(found, origin.position, origin.operands, *second, operation)
        site.settings.add(Settings.of(found, is_trained=not is_outside_training()))
        site.partners.update(family.origin.position for family in reading.family.partners)
        site.fused += 1
        origin.is_fused, origin.has_dropout, origin.versions = True, bool(found.arguments.dropout), []
        self._outputs[result] = site

    def _follow_output(self, operation: Operation, result: Any) -> None:
        for site in [self._outputs[x] for x in operation.tensors() if x in self._outputs]:
            if operation.name in _KEEPING_THE_LAYOUT and not operation.in_place:
                self._outputs[result] = site
            elif operation.name not in _TAKING_ANY_LAYOUT:
                site.takes_any_layout = False


def _agrees(found: Fused, result: Tensor) -> bool:
    arguments = found.arguments._replace(dropout=0.0)
    truth, plain = (found.restore(call.route(Router(Oracle(x)), *arguments)).double() for x in (torch.float64, None))
    result = result.nan_to_num()  # the plain formula's for a query that sees no key, where kernels give zeros
    return row_error(result, truth) <= OUTPUT_FACTOR * row_error(plain, truth) + 2 * epsilon(result.dtype)


@contextmanager
def _pushed(mode: TorchFunctionMode) -> Iterator[None]:
    TorchFunctionMode.__enter__(mode)
    try:
        yield
    finally:
        compat.remove_function_mode(mode)


@contextmanager
def _unnoticed(with_gradients: bool = False) -> Iterator[None]:
    """Checkpointing counts the operators that it sees, and the tensors that they save."""
    with compat.without_dispatch_modes(), torch.set_grad_enabled(with_gradients):
        yield
