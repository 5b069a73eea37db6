"""The answer for a script: how much faster it can train, and what each change adds."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from attnbench import numbers
from attnbench.changes import Changes
from attnbench.config import roles
from attnbench.report.table import Grid
from attnbench.results.ranking import Standing
from attnbench.results.record import Cell, Metrics

_PRECISIONS = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16", "bf16-true": "bf16", "16-true": "fp16"}
_WORTH_MORE_TRIALS = 1.05


def changes_of(cell: Cell) -> Changes:
    return Changes(cell.sized_config, cell.habits)


def precision_of(cell: Cell) -> str:
    assert cell.habits
    changes = changes_of(cell).by_name
    own = "bf16-mixed" if "precision" in changes else cell.habits.precision
    in_tf32 = own == "32-true" and cell.habits.device == "cuda" and cell.habits.tf32 != ("tf32" in changes)
    return "TF32" if in_tf32 else _PRECISIONS.get(own, own)


@dataclass(frozen=True)
class ScriptAnswer:
    as_is: Cell
    own: Cell  # the row to train with in the script's own precision
    lower: Cell | None
    cells: dict[str, Cell]  # of the group

    @classmethod
    def of(cls, standing: Standing, cells: list[Cell]) -> Self | None:
        """None unless the rows have verdicts against the script as it is."""
        own = standing.recommended
        cells = [cell for cell in cells if cell.group == own.group]
        by_id = {cell.id: cell for cell in cells}
        as_is = by_id.get(own.vs_baseline.cell) if own.vs_baseline else None
        if not as_is or not as_is.habits or not roles.is_unchanged(as_is.config) or own.lowers_precision:
            return None
        if len(as_is.trials) < 2 or any(trial.had_other_work for cell in cells for trial in cell.trials):
            return None
        return cls(as_is, own, standing.in_lower_precision, by_id)

    @property
    def fastest(self) -> Cell:
        return self.lower or self.own

    def sentences(self, *, needs_an_edit: bool = False) -> list[str]:
        if self.fastest is self.as_is and (row := self._likely_gain()):
            return [
                f"The script seemed {_gain(row)} as fast with {numbers.listed(changes_of(row).words_beyond())}, but "
                "the trials scatter too much to be sure. Run more of them (measure.trials) before you change it."
            ]
        if self.fastest is self.as_is and needs_an_edit:
            return [f"attnbench cannot speed this script up by itself: {self._why_nothing_gains()}."]
        if self.fastest is self.as_is:
            return [f"Leave the script as it is: {self._why_nothing_gains()}."]
        before, after = _metrics(self.as_is), _metrics(self.fastest)
        times = f"{numbers.significant(before.step_ms)} → {numbers.significant(after.step_ms)} ms a step"
        if before.peak_memory_bytes and after.peak_memory_bytes:
            sizes = [numbers.size(each.peak_memory_bytes or 0) for each in (after, before)]
            times += f", in {sizes[0]} in place of {sizes[1]}" if sizes[0] != sizes[1] else ""
        if not self.lower:
            return [f"Your script can train {_gain(self.own)} as fast: {times}."]
        rest = "nothing is shown to be faster" if self.own is self.as_is else f"it can be {_gain(self.own)} as fast"
        return [
            f"Your script can train {_gain(self.lower)} as fast in {precision_of(self.lower)}: {times}.",
            f"In {precision_of(self.as_is)}, as now, {rest}.",
        ]

    def _likely_gain(self) -> Cell | None:
        rows = (cell for cell in self.cells.values() if not cell.given_up and not cell.is_fragile)
        gains = {x.id: gain.ratio for x in rows if (gain := x.vs_baseline) and gain.verdict == "undecided"}
        best = max(gains, key=gains.__getitem__, default=None)
        return self.cells[best] if best and gains[best] > _WORTH_MORE_TRIALS else None

    def _why_nothing_gains(self) -> str:
        others = [cell for cell in self.cells.values() if cell is not self.as_is]
        if not (timed := [cell for cell in others if cell.status == "ok"]):
            return "no change that was tried works for it" if others else "there is no change to try"
        tried = dict.fromkeys(words for cell in timed for words in changes_of(cell).words_beyond())
        return f"it was not shown to be faster with {numbers.listed(list(tried), 'or')}"

    def path(self) -> list[Cell]:
        """From the script as it is to the fastest row, each with one change more."""
        path = [self.fastest]
        while path[0] is not self.as_is:
            path.insert(0, self.cells.get(path[0].builds_on or "", self.as_is))
        if self.fastest.config.attention == self.as_is.config.attention:  # the search may have left a backend again
            path = [cell for cell in path if cell.config.attention == self.as_is.config.attention]
        return [cell for cell in path if cell.metrics]

    def grid(self) -> Grid | None:
        if self.fastest is self.as_is:
            return None
        path = self.path()
        rows = [_row("nothing", self.as_is)]
        for before, cell in pairwise(path):
            rows.append(_row(("" if before is self.as_is else "+ ") + _step(before, cell), cell))
        if self.own not in path:
            rows.append(
                _row(f"in {precision_of(self.own)}: {', '.join(changes_of(self.own).words_beyond())}", self.own)
            )
        return Grid("", ["what changes", "ms", "gain", "memory", "check"], rows).without_blank_columns()

    def tried_in_vain(self) -> list[str]:
        """The changes that a search has given up. One that the answer has in another row is named with its row."""
        taken = {words for cell in (self.own, self.fastest) for words in changes_of(cell).words_beyond()}
        shown, tried = {cell.id for cell in self.path()}, []
        for cell in (cell for cell in self.cells.values() if cell.given_up and cell.id not in shown):
            words = changes_of(cell).words_beyond(changes_of(self.cells.get(cell.builds_on or "", self.as_is)))
            tried.append(" with ".join(changes_of(cell).words_beyond() if taken.issuperset(words) else words))
        return tried

    def edits(self) -> list[tuple[str, str]]:
        """What to write in the script in place of `exec`, each with where."""
        cell, changes = self.fastest, changes_of(self.fastest)
        edits = []
        if cell.config.attention != self.as_is.config.attention:
            for place in cell.written_out:
                lines = place.where + (f" to {place.last_line}" if place.last_line else "")
                edits.append((f"By hand, in place of the two products and the scores' steps at {lines}", place.call))
            if cell.call_to_write and not (cell.written_out and cell.config.attention == "sdpa"):
                edits.append((f"By hand, for {cell.config.attention_name}, call", cell.call_to_write))
        assert cell.habits
        lines_by_hand = ((change.words(), change.by_hand(cell.habits)) for change in changes.by_name.values())
        return edits + [(f"By hand, for {words}", line) for words, line in lines_by_hand if line]


def _metrics(cell: Cell) -> Metrics:
    assert cell.metrics
    return cell.metrics


def _gain(cell: Cell) -> str:
    assert cell.vs_baseline
    return f"{cell.vs_baseline.ratio:.2f}×"


def _step(before: Cell, cell: Cell) -> str:
    words = changes_of(cell).words_beyond(changes_of(before))
    words += [f"{name}={value}" for name, value in cell.config.env.items() if before.config.env.get(name) != value]
    if cell.written_out and cell.config.attention != before.config.attention and not before.builds_on:
        more = f" and {len(cell.written_out) - 1} more" if len(cell.written_out) > 1 else ""
        words[0] += f" at {cell.written_out[0].where}{more}"
    text = ", ".join(words)
    if before.config.compile.enabled and text == "torch.compile with CUDA graphs":
        return "CUDA graphs"
    if before.config.compile.enabled and cell.config.compile.options != before.config.compile.options:
        return text.removeprefix("torch.compile, ")
    if cell.compile and cell.config.compile.model_dump() != before.config.compile.model_dump():
        breaks = numbers.counted(cell.compile.graph_breaks, "graph break") if cell.compile.graph_breaks else None
        text += f" ({cell.compile.seconds:.0f} s, {breaks or 'no graph break'})"
    return text


def _row(what: str, cell: Cell) -> list[str]:
    metrics, is_plain = _metrics(cell), bool(cell.vs_baseline and cell.vs_baseline.cell == cell.id)
    memory = numbers.size(metrics.peak_memory_bytes) if metrics.peak_memory_bytes else ""
    check = "" if roles.is_unchanged(cell.config) else "same attention"
    if cell.check and cell.check.against_as_is is not None:
        check = f"gradients within {precision_of(cell)}'s rounding" if cell.lowers_precision else "same gradients"
    doubt = ", undecided" if cell.vs_baseline and cell.vs_baseline.verdict == "undecided" else ""
    gain = "" if is_plain else _gain(cell) + (" in one trial" if len(cell.trials) == 1 else doubt)
    return [what, numbers.significant(metrics.step_ms), gain, memory, check]
