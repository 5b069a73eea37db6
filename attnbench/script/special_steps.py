"""Finds the steps of a start that do more than a plain one, such as sampling, and whether they come in a cycle."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from attnbench.script.timed_steps import Row, Step

_LONGEST_CYCLE = 32
_NEARLY_ALL = 0.75  # what so many steps do is no cycle, but part of a plain step
_SLOW = 1.5  # times a like step
_MATTERS = 0.1  # of a row's time
_TIMES_FOR_A_CYCLE = 3


class Special(NamedTuple):
    steps: set[Step]
    cycle: float | None = None  # None if they are rarer than any cycle
    would_tell: Row | None = None  # if it is too soon to know, the row to time for longer
    pattern: tuple[int, ...] = ()  # each step's calls without gradients, where unlike special steps share a cycle


def special_steps(history: Sequence[Step], rows: Sequence[Row], usual_events: int) -> Special:
    """Steps with more than `usual_events` evaluate or save, and are dealt with elsewhere."""
    training, now = [step for step in history if step.other_events <= usual_events], history[-1].number
    usual = min(step.calls_without_gradients for step in training)
    sampling = [step for step in training if step.calls_without_gradients > usual]
    if len(sampling) > _NEARLY_ALL * len(training):
        return Special(set())
    is_recent = bool(sampling) and now - sampling[-1].number <= _LONGEST_CYCLE
    if len({step.calls_without_gradients for step in sampling}) > 1 and (pattern := _repeated_calls(history)):
        return Special(set(sampling), len(pattern), None, pattern)
    if len(sampling) > 1:
        gap = (sampling[-1].number - sampling[0].number) / (len(sampling) - 1)
        return Special(set(sampling), gap if gap <= _LONGEST_CYCLE and is_recent else None)
    slow = _slow_steps(history, rows, usual_events)
    if slow.cycle:
        return slow
    return Special({*sampling, *slow.steps}, None, rows[-1] if is_recent else slow.would_tell)


def _repeated_calls(history: Sequence[Step]) -> tuple[int, ...]:
    """Give the shortest run of calls without gradients that the steps repeat exactly, if there is one."""
    calls = [step.calls_without_gradients for step in history[1:]]  # the first may hold what came before the training
    lengths = range(2, min(_LONGEST_CYCLE, len(calls) // 2) + 1)
    return next((tuple(calls[:length]) for length in lengths if calls[length:] == calls[:-length]), ())


def _slow_steps(history: Sequence[Step], rows: Sequence[Row], usual_events: int) -> Special:
    """Work that makes no call of attention, or a compiled one, shows only in the time of some steps."""
    slow, comparable, matters = set[Step](), list[Step](), False
    for row in rows:
        steps = [x for x in row.timed if not (x.is_first_use or x.compiled or x.other_events > usual_events)]
        if steps:
            usual, per_size = median_low(x.ms for x in steps), median_low(x.ms / x.size for x in steps)
            own = {step for step in steps if step.ms > _SLOW * max(usual, per_size * step.size)}
            matters |= sum(step.ms - usual for step in own) > _MATTERS * sum(step.ms for step in steps)
            slow, comparable = slow | own, comparable + steps
    for cycle in range(2, _LONGEST_CYCLE + 1):
        for phase, count in Counter(step.number % cycle for step in slow).most_common(1):
            in_phase = sum(step.number % cycle == phase for step in comparable)
            if count >= _TIMES_FOR_A_CYCLE and count == in_phase and 2 * count > len(slow):
                return Special({step for step in history if step.number % cycle == phase}, cycle)
    return _without_a_cycle(slow, rows, history[-1].number) if matters else Special(set())


def _without_a_cycle(slow: set[Step], rows: Sequence[Row], now: int) -> Special:
    """Rare slow steps are the script's own work, unless one row has them all and another shows that it has none."""
    numbers = sorted(step.number for step in slow)
    gaps = [later - earlier for earlier, later in pairwise(numbers)]
    may_be_a_cycle = now - numbers[0] <= (_TIMES_FOR_A_CYCLE - 1) * _LONGEST_CYCLE
    would_tell = rows[-1] if may_be_a_cycle else None
    if gaps and min(gaps) <= _LONGEST_CYCLE:
        return Special(set(), None, would_tell)
    others = [row for row in rows if slow.isdisjoint(row.timed)]
    if gaps and others and len(others) == len(rows) - 1:
        longest = max(others, key=lambda row: len(row.timed))
        has_shown_it = len(longest.timed) > 2 * max(gaps)  # twice, since its windows do not all follow each other
        return Special(set()) if has_shown_it else Special(slow, None, longest)
    return Special(slow, None, would_tell)
