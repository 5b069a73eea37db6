"""Checks the rows of one start against `as_is`."""

import math
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from attnbench.attention.check.tolerance import epsilon, times
from attnbench.attention.intercept.dispatch import forward, observe_with
from attnbench.changes import Changes
from attnbench.changes.adam import ADAM
from attnbench.changes.model import MODEL
from attnbench.config.schema import CompileSettings
from attnbench.loop.compile import many_graphs
from attnbench.loop.ranks import Ranks
from attnbench.processes.messages import Failed
from attnbench.results.record import Habits
from attnbench.script.against_as_is import comparison
from attnbench.script.against_as_is.comparison import IN_LOWER_PRECISION, Bounds, Choices, Difference, Reference
from attnbench.script.against_as_is.origin import activations, first_to_differ
from attnbench.script.against_as_is.passes import Outcome, Passes
from attnbench.script.against_as_is.tape import Tape
from attnbench.script.steps import failure_in_the_script

_BLIND = 0.02  # two passes of `as_is` that differ by this much leave a tolerance that hides real faults
_DISTURBED_PASSES = 4
_FURTHER_BATCHES = 2
_OF_AN_ACTIVATION = 0.1  # in lower precision


class _NotComparedError(Exception):
    pass


@dataclass
class Verdict:
    share: float | None = None  # of the tolerance; None if the row was not compared
    notes: list[str] = field(default_factory=list)
    failure: Callable[[], Failed] | None = None  # finding where it begins spoils the compiler, so that is put off
    may_be_chance: bool = False  # the failure, on this batch


class AgainstAsIs:
    """No row's changes may be applied while it works."""

    def __init__(
        self, script: Habits, device: torch.device, ranks: Ranks, *, is_another_function: bool = False
    ) -> None:
        self._script, self._device, self._ranks, self.tape = script, device, ranks, Tape(device)
        self._is_another_function = is_another_function  # than the backends compute
        self._references: dict[bool, tuple[Reference, dict[str, float]]] = {}  # by whether nothing was compiled

    def before_backward(self, outputs: Any) -> None:
        self.tape.before_backward(outputs)

    def verdicts(
        self, rows: list[Changes], *, has_steps_to_spare: bool
    ) -> Generator[None, None, dict[Changes, Verdict]]:
        """It lets the script make one step as it is, or a few."""
        optimizers = [row for row in rows if "optimizer" in row.by_name]
        with ExitStack() as stack:
            if optimizers:  # all such rows have the same setting, which is not the script's
                errors = stack.enter_context(ADAM.comparing(fused=optimizers[0].config.train.fused_optimizer))
            yield from self._record_a_step()
        found = self._at_these_weights(rows)
        # Without dropout a row has a new graph, which cannot show yet that it has frozen what the script changes.
        again = [row for row in rows if row.compiles_the_model and self._passes.is_noisy and not found[row].failure]
        if again and has_steps_to_spare:
            with _uncompiled():
                yield
            found |= self._at_these_weights(again)
        for _ in range(_FURTHER_BATCHES if has_steps_to_spare else 0):
            if doubtful := [row for row in rows if found[row].may_be_chance]:
                yield from self._record_a_step()
                found |= self._at_these_weights(doubtful)
        for row in (row for row in optimizers if not found[row].failure):
            found[row] = _with_the_update(found[row], self._ranks.highest(max(errors, default=0)))
        return found

    def _record_a_step(self) -> Iterator[None]:
        self.tape = Tape(self._device)
        with _uncompiled(), self.tape.recording():
            yield
        self.tape.is_whole = all(self._ranks.gather(self.tape.is_whole))

    def _at_these_weights(self, rows: list[Changes]) -> dict[Changes, Verdict]:
        self._passes, self._references = Passes(self.tape), {}
        return {row: self._verdict_on(row) for row in rows}

    def _verdict_on(self, row: Changes) -> Verdict:
        changes_the_model = bool(row.by_name.keys() - {"backend", "optimizer"})
        if not changes_the_model and not row.swaps_attention:
            return Verdict()
        # The backend has had a check of its own, also compiled. That is enough if the model cannot be compared.
        try:
            if self._is_another_function and row.swaps_attention:
                raise _NotComparedError("as_is computes a different function")
            if not all(self._ranks.gather(self.tape.has_an_end and bool(self.tape.weights))):
                raise _NotComparedError("no backward pass could be followed to a module of the script's")
            with many_graphs():
                return self._compared(row, uncompiled=self._script.compile != "eager" and not changes_the_model)
        except Exception as error:
            traceback.print_exc()
            why = str(error) if isinstance(error, _NotComparedError) else failure_in_the_script(error).cause
        cause = f"its gradients cannot be compared with those of as_is: {why}"
        if changes_the_model:
            return Verdict(failure=lambda: Failed("unsupported", cause, is_the_rows_own=True))
        return Verdict(notes=[f"A backend is checked on the script's calls alone, since {cause}."])

    def _compared(self, row: Changes, *, uncompiled: bool) -> Verdict:
        reference, drift = self._reference(uncompiled=uncompiled)
        with _uncompiled(uncompiled), _applied(row), _counting_attention() as calls:
            found = self._passes.outcome()
        if row.by_name.keys() <= {"backend", "optimizer"} and not calls:
            return Verdict()  # its attention lies outside the model
        if row.lowers_precision:
            return self._verdict(row, self._in_lower_precision(reference, found, dict(drift)), _OF_AN_ACTIVATION)
        rounding = comparison.rounding_of(self._script)
        bounds = Bounds.of_rounding(rounding)
        for seed in range(_DISTURBED_PASSES + 1):
            difference = self._largest(reference.largest_difference(found, bounds, reference.scatter))
            if difference.share <= 1 or difference.share == math.inf or seed == _DISTURBED_PASSES:
                break
            _widen(reference.scatter, reference.distances_of(self._disturbed(rounding, seed)))
        return self._verdict(row, difference, bounds.each)

    def _in_lower_precision(self, reference: Reference, found: Outcome, scatter: dict[str, float]) -> Difference:
        own: Choices | None = None
        for seed in range(_DISTURBED_PASSES + 1):
            difference = self._largest(reference.largest_difference(found, IN_LOWER_PRECISION, scatter))
            if difference.share <= 1 or difference.share == math.inf or seed == _DISTURBED_PASSES:
                break
            if own is None:
                with (own := Choices()):
                    self._disturbed(0, seed)
            with (others := Choices()):
                jumps = reference.distances_of(self._disturbed(epsilon(torch.bfloat16), seed))
            if all(self._ranks.gather(others.are_those_of(own))):
                continue
            if (share := self._ranks.highest(reference.share_of_the_gradient(jumps))) > IN_LOWER_PRECISION.whole:
                raise _NotComparedError(
                    f"a rounding error changes one of the model's choices, such as a sample or an expert, and with "
                    f"it {share:.0%} of the gradient"
                )
            _widen(scatter, jumps)
        return difference

    def _disturbed(self, rounding: float, seed: int) -> Outcome:
        with _uncompiled(), comparison.with_other_rounding(rounding, seed):
            return self._passes.outcome()

    def _largest(self, difference: Difference) -> Difference:
        of_all = self._ranks.gather(difference)
        are_single = all(each.is_of_single_weights for each in of_all)
        return max(of_all, key=lambda each: each.share)._replace(is_of_single_weights=are_single)

    def _reference(self, *, uncompiled: bool) -> tuple[Reference, dict[str, float]]:
        if uncompiled not in self._references:
            with _uncompiled(uncompiled):
                first = self._passes.outcome() if self._references else self._passes.first()
                reference = Reference.of(first, self._passes.outcome(), self._passes.weights)
            self._references[uncompiled] = reference, dict(reference.scatter)
        reference = self._references[uncompiled][0]
        if not all(self._ranks.gather(reference.outcome.is_finite and reference.drift < math.inf)):
            raise _NotComparedError("in a repeated step of as_is, they are zero or not finite")
        if (drift := self._ranks.highest(reference.drift)) > max(_BLIND, comparison.rounding_of(self._script) * 4):
            raise _NotComparedError(
                f"two passes of as_is from one state differ by {drift:.0%}. Draw from torch's own generator, and keep "
                "what changes from step to step in the model's attributes"
            )
        return self._references[uncompiled]

    def _verdict(self, row: Changes, difference: Difference, of_an_activation: float) -> Verdict:
        def failure() -> Failed:
            how = f"by {_percent(difference.relative)}" if difference.relative < math.inf else "without bound"
            cause = f"from the same weights and batch, {difference.what} differs from that of as_is {how}"
            module = None
            with suppress(Exception):  # hooks can break a graph that must be whole
                module = self._origin(row, of_an_activation)
            return Failed("wrong", cause + (f". It begins in {module}" if module else ""), is_the_rows_own=True)

        if difference.share <= 1:
            return Verdict(difference.share)
        return Verdict(failure=failure, may_be_chance=row.lowers_precision and difference.is_of_single_weights)

    def _origin(self, row: Changes, bound: float) -> str | None:
        config = row.config
        if row.compiles_the_model:  # tracing is quick, and what most models mind
            traced = CompileSettings(mode="aot_eager", scope=config.compile.scope, dynamic=config.compile.dynamic)
            config = config.model_copy(update={"compile": traced})
        torch.compiler.reset()  # or the graphs would run without the hooks
        with many_graphs(), activations() as true:
            self._passes.outcome()
        with many_graphs(), activations() as found, _applied(Changes(config, self._script)):
            self._passes.outcome()
        return first_to_differ(found, true, bound) if MODEL.roots else None


def _widen(scatter: dict[str, float], distances: dict[str, float]) -> None:
    scatter |= {what: max(distance, scatter.get(what, 0)) for what, distance in distances.items()}


def _with_the_update(verdict: Verdict, share: float) -> Verdict:
    if share <= 1:
        return replace(verdict, share=max(share, verdict.share or 0))
    cause = f"from the same state, its update of a weight is off by {times(share)} the tolerance"
    return Verdict(failure=lambda: Failed("wrong", cause, is_the_rows_own=True))


def _percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


@contextmanager
def _counting_attention() -> Iterator[list[None]]:
    calls: list[None] = []

    def count(*call: Any) -> Any:
        calls.append(None)
        return forward(*call)

    observer = observe_with(torch.compiler.disable(count))
    try:
        yield calls
    finally:
        observe_with(observer)


@contextmanager
def _applied(changes: Changes) -> Iterator[None]:
    changes.begin_turn()
    try:
        yield
    finally:
        changes.end_turn()


@contextmanager
def _uncompiled(wanted: bool = True) -> Iterator[None]:
    if not wanted:
        yield
        return
    torch.compiler.set_stance("force_eager")
    try:
        yield
    finally:
        torch.compiler.set_stance("default")
