"""Chooses the steps of each row that count, so that all rows of a start are timed on the same work. It needs no torch.

The rows take turns in one training, so each gets other steps. For a script whose steps are all alike, that is fair as
it is. For any other, `SameWork` sorts the steps:

| step | what happens to it |
|---|---|
| It evaluates, saves, or does something that is rarer than every 32 steps | It is left out of all rows |
| It is the row's first with its shape | It is left out, since a long training pays that once. It gives `shape_cost` |
| It does something that recurs, such as sampling | Each row gets whole cycles of such steps and plain ones |
| Its batch has another size than others | It counts only if every row has a step of about that size |

`row_that_needs_more` says which row has too few steps left after that, and is to be timed for longer.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from statistics import fmean, median, median_low

from attnbench.script.special_steps import special_steps
from attnbench.script.timed_steps import MOST_SECONDS, Row, Step, seconds_of
from attnbench.timing.shapes import hardly_any_repeat, shapes_in_all

_ALIKE, _ALIKE_IN_ALL = 1.05, 1.02  # the sizes of two steps, and of two rows' steps together
_STEPS_OF_STARTING = 5  # in which a script may evaluate its untrained model, or find its loss scale
_ENOUGH_MATCHES = 0.7  # of the steps that the earlier rows have in common
_SIGNS_OF_OTHER_WORK = ("other_events", "calls_without_gradients")
_COSTLY_FIRST_USE = 1.5  # times the quickest step of any row


class SameWork:
    def __init__(self, history: Sequence[Step], rows: Sequence[Row], min_steps: int, seconds: float) -> None:
        """`history` has every step of the start so far. The first of `rows` sets the work for the others."""
        self.history, self.rows, self.min_steps, self.seconds = history, rows, min_steps, seconds
        self.has_a_trend = rows[0].is_exhausted() and _has_a_trend([step.size for step in history])
        hardly_repeat = hardly_any_repeat([step.shape for step in history])
        lacking = [row for row in rows if hardly_repeat or all(step.is_first_use for step in row.timed)]
        # Where a new shape costs a second, a row's usual time ends long before one of some hundred shapes comes again.
        patience = 3 * MOST_SECONDS if hardly_repeat else math.inf
        self._waiting_for_repeats = [
            row for row in lacking if _has_costly_first_uses(row, rows) and not row.is_exhausted(None, patience)
        ]
        self.new_shapes_are_usual = self.has_a_trend or (
            not self._waiting_for_repeats and any(row.is_exhausted() for row in lacking)
        )
        self._usual_events = median_low(step.other_events for row in rows for step in row.timed)
        self._special, self.cycle, self._would_tell, self._pattern = special_steps(history, rows, self._usual_events)
        if any(row.is_exhausted(self.cycle) and not self._whole_cycles(self._usable_of(row)) for row in rows):
            self.cycle = None  # what one row cannot get is left out of all
        self._usable = [self._usable_of(row) for row in rows]
        self._sizes_vary = len({step.size for steps in self._usable for step in steps}) > 1

    def chosen(self) -> list[list[Step]]:
        """Give the steps that count, for each row. A row has none if it had no steps like the first row's."""
        if not self._sizes_vary:
            return [self._whole_cycles(steps) or steps for steps in self._usable]
        common, matches = self._paired()
        return [[pairs[step] for step in common] if pairs else [] for pairs in matches]

    def shortest_window(self) -> list[Step]:
        """Give the fewest of the first row's steps that make a window, for rows that need starts of their own."""
        steps = self._usable[0]
        windows = (self._whole_cycles(steps[:count]) for count in range(self.min_steps, len(steps)))
        long_enough = (x for x in windows if len(x) >= self.min_steps and seconds_of(x) >= self.seconds)
        return next(long_enough, self._whole_cycles(steps) or steps)

    def row_that_needs_more(self) -> int | None:
        matches = self._paired()[1] if self._sizes_vary else []
        for place, (row, steps) in enumerate(zip(self.rows, self._usable, strict=True)):
            if self.has_a_trend or (row.is_exhausted(self.cycle) and row not in self._waiting_for_repeats):
                continue
            counting = [step for step in self._whole_cycles(steps) if self._counts(step)]
            is_cut = len(counting) < len(row.timed)
            if is_cut and (len(counting) < self.min_steps or seconds_of(counting) < self.seconds / 2):
                return place
            if row is self._would_tell or (matches and not matches[place]):
                return place
        return None

    def left_out(self, row: Row) -> list[Step]:
        """List the row's timed steps that did other work than training."""
        return [step for step in row.timed if self._does_other_work(step)]

    def recurring_work(self) -> tuple[float, float] | None:
        """Give the milliseconds that evaluating, sampling or saving adds to a step, and how many steps apart it comes.

        It falls into few windows, so all steps of the start count. What was seen once is taken to recur.
        """
        usual_calls, costs = min(step.calls_without_gradients for step in self.history), {}
        for row in self.rows:
            plain_ms = median(step.ms for step in self._usable_of(row))
            for step in filter(self._does_other_work, row.steps):
                is_more_than_slow = step.other_events > self._usual_events or step.calls_without_gradients > usual_calls
                if is_more_than_slow and step.number > _STEPS_OF_STARTING:
                    costs[step.number] = None if step.compiled else max(0.0, step.ms - plain_ms)
        if not (known := [cost for cost in costs.values() if cost is not None]):
            return None
        first, last, now = min(costs), max(costs), self.history[-1].number
        gap = (last - first) / (len(costs) - 1) if len(costs) > 1 else first - 1
        return fmean(known), max(gap, now - last, now / (len(costs) + 1))

    def shape_cost_ms(self, row: Row) -> float | None:
        """Say what the row pays once for a new shape. A shape that another row has met may come cheaper."""
        repeats = [step for step in row.timed if self._counts(step) and step not in self._special]
        firsts = [x for x in row.steps if x.is_first_use and not x.compiled and x not in self._special]
        firsts = [step for step in firsts[1:] if not self._does_other_work(step)]  # the very first pays for much else
        if self.new_shapes_are_usual or not repeats or not firsts:
            return None
        costs = [x.ms - min(repeats, key=lambda like: abs(like.size - x.size)).ms for x in firsts]
        return max(0.0, median([cost for cost, x in zip(costs, firsts, strict=True) if x.is_new] or costs))

    def is_usual(self, step: Step, row: Row, counted: Sequence[Step]) -> bool:
        """Say whether a later step can stand for the row's `counted` ones in a profile."""
        costs_ms = (self.shape_cost_ms(row) or 0.0) if step.is_first_use else 0.0
        pays_once = costs_ms > (_ALIKE - 1) * median(each.ms for each in counted)
        if pays_once or (step.compiled and not self.new_shapes_are_usual):
            return False
        # Its time tells nothing, since watching a step slows it.
        if any(getattr(step, sign) > max(getattr(each, sign) for each in counted) for sign in _SIGNS_OF_OTHER_WORK):
            return False
        sizes = sorted(each.size for each in counted)
        quarter = len(sizes) // 4
        return sizes[quarter] / _ALIKE <= step.size <= sizes[-1 - quarter] * _ALIKE

    def shapes(self) -> int:
        return shapes_in_all([step.shape for step in self.history])

    def _does_other_work(self, step: Step) -> bool:
        return step.other_events > self._usual_events or (step in self._special and not self.cycle)

    def _counts(self, step: Step) -> bool:
        is_paid_once = (step.is_first_use or step.compiled) and not self.new_shapes_are_usual
        return not is_paid_once and not self._does_other_work(step)

    def _usable_of(self, row: Row) -> list[Step]:
        return [step for step in row.timed if self._counts(step)] or row.timed

    def _whole_cycles(self, steps: list[Step]) -> list[Step]:
        """Keep as many special and plain steps as make whole cycles."""
        if not self.cycle:
            return steps
        in_a_cycle: Mapping[int, float] = Counter(self._pattern) or {True: 1, False: self.cycle - 1}
        by_kind = self._by_kind(steps)
        cycles = min(int(len(by_kind[kind]) / count + 1e-9) for kind, count in in_a_cycle.items())
        kept = {step for kind, count in in_a_cycle.items() for step in by_kind[kind][: round(cycles * count)]}
        return [step for step in steps if step in kept]

    def _kind(self, step: Step) -> int:
        return step.calls_without_gradients if self._pattern else step in self._special

    def _by_kind(self, steps: Iterable[Step]) -> dict[int, list[Step]]:
        found = defaultdict(list)
        for step in steps:
            found[self._kind(step)].append(step)
        return found

    def _paired(self) -> tuple[list[Step], list[dict[Step, Step]]]:
        """Give the first row's steps that every row has a like of, and for each row those likes, if it has enough."""
        common = self._usable[0]
        matches = [{step: step for step in common}]
        for row, steps in zip(self.rows[1:], self._usable[1:], strict=True):
            pairs = self._matches(common, steps)
            paired = self._whole_cycles(list(pairs))
            enough = _ENOUGH_MATCHES * len(self._whole_cycles(common))
            if row.is_exhausted(self.cycle):
                enough = min(enough, self.min_steps)
            if paired and len(paired) >= enough and have_size([pairs[step] for step in paired], mean_size(paired)):
                common = paired
            else:
                pairs = {}
            matches.append(pairs)
        return self._whole_cycles(common) or common, matches

    def _matches(self, first: list[Step], other: list[Step]) -> dict[Step, Step]:
        """Pair the first row's steps with the other row's of the nearest size.

        Special steps are few, and their time is mostly their other work, so those need not be as near.
        """
        found, size = {}, attrgetter("size")
        unused = self._by_kind(sorted(other, key=size))
        for step in first:
            like = unused[self._kind(step)]
            above = bisect_left(like, step.size, key=size)
            nearest = min(like[max(0, above - 1) : above + 1], key=lambda x: abs(x.size - step.size), default=None)
            if nearest and (step in self._special or _are_within(nearest.size, step.size, _ALIKE)):
                found[step] = nearest
                like.remove(nearest)
        return found


def mean_size(steps: Sequence[Step]) -> float:
    return fmean(step.size for step in steps)


def have_size(steps: Sequence[Step], size: float) -> bool:
    return _are_within(mean_size(steps), size, _ALIKE_IN_ALL)


def _are_within(first: float, second: float, factor: float) -> bool:
    return max(first, second) <= factor * min(first, second)


def _has_costly_first_uses(row: Row, rows: Sequence[Row]) -> bool:
    if not (first_uses := [step for step in row.timed if step.is_first_use]):
        return False
    size = median_low(step.size for step in first_uses)
    # A smaller batch is quicker anyway, by at most the square of its size.
    quickest = min(step.ms * max(1.0, size / step.size) ** 2 for each in rows for step in each.timed)
    return median(step.ms for step in first_uses) > _COSTLY_FIRST_USE * quickest


def _has_a_trend(sizes: list[float]) -> bool:
    """Say whether each batch is larger than the last, or each smaller, as in data that is sorted by length."""
    moves = {(later > earlier) - (later < earlier) for earlier, later in pairwise(sizes)}
    return moves in ({1}, {-1})
