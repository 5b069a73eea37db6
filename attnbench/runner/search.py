"""Finds the fastest way to train a script whose user has named no change.

A grid of all changes would compile dozens of times. So each stage adds one change to the fastest row so far, and gives
that new row its first trial. A row that fails or gains nothing is not built on. The later rounds then time the others.

    attention -> torch.compile -> bf16, or else TF32 -> convolutions as matmuls -> CUDA graphs -> the fused optimizer

From the third stage on there are two leaders: one in the script's own precision, and one in a lower. What a stage
decides is in the cells, so a resumed run goes through the stages again, and times only the rows that it lacks.

Compiling takes most of a search's time. So where several starts fit on the machine, the rows that the later
stages will probably ask for compile side by side, and are timed with the backends. Those of no use are removed.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from attnbench.attention.catalog import AS_IS, UNFUSED
from attnbench.changes import Changes
from attnbench.processes.messages import AttentionAlone
from attnbench.results.ranking import speed_ratio
from attnbench.results.record import Cell
from attnbench.results.shares import gpu_waits
from attnbench.results.statistics import TIE
from attnbench.runner.first_answer import other_fused_backends, worth_a_row
from attnbench.runner.schedule import Scheduler
from attnbench.runner.scripts import ScriptLauncher
from attnbench.runner.search_rows import (
    BF16,
    breaks_more,
    may_gain_by_matmuls,
    may_gain_in_bf16,
    reads_masks,
    saves_gpu_time,
    with_change,
)

_CLEARLY_SLOWER = 0.9  # where steps differ, the first trials of two starts tell no more than that
_CLEARLY_QUICKER = 1.05  # attention alone
_COMPILE, _GRAPHS = {"compile": {"mode": "inductor"}}, {"compile": {"mode": "reduce-overhead"}}
_MATMULS = {"compile": {"options": {"conv_1x1_as_mm": True}}}
_TF32, _FUSED = {"train": {"tf32": True}}, {"train": {"fused_optimizer": True}}


class Search:
    def __init__(self, script: ScriptLauncher, scheduler: Scheduler, config_folder: Path) -> None:
        self.script, self.scheduler, self.run, self.folder = script, scheduler, script.run, config_folder
        self.recorded, self.habits = script.recorded, script.recorded.habits
        self.as_is = next(cell for cell in script.cells if cell.search_is_due)
        self.is_uneven = self.recorded.is_uneven
        self._asked_for: set[str] = set()  # the ids of the stages' rows

    def go(self) -> None:
        backends = [cell for cell in self.script.cells if not cell.builds_on]
        expected = self._expected_leader(backends)
        ahead = self._rows_ahead(expected) if expected else []
        self._time([*backends, *ahead], "attention, and the next changes beside it" if ahead else "attention")
        if self.as_is.status == "ok":
            own = self._best_compiled([*backends, *self._in_place_of_failed_ones()], expected if ahead else None)
            lower = self._in_lower_precision(own)
            for stage in (self._with_matmuls, self._with_cuda_graphs):
                own, lower = stage(own), lower and stage(lower)
            own = self._faster_row_ahead(own, lowers_precision=False) or own
            lower = self._faster_row_ahead(lower or own, lowers_precision=True) or lower
            self._with_a_fused_optimizer([own, lower] if lower else [own])
        if self.run.out_of_time:
            return
        for cell in self._not_asked_for():
            self.script.remove(cell)
        self.as_is.search_is_due = False
        if self.is_uneven and len(self.script.cells) > len(backends):
            self._forget_the_trials()
        self.run.save()

    def _in_place_of_failed_ones(self) -> list[Cell]:
        """Time the backends that had no row because of one that has now failed inside the script."""
        found: list[Cell] = []
        while not self.run.out_of_time and (back := self.script.bring_back()):
            for cell in back:
                self.scheduler.add(cell, self.script)
            self.script.check_rows(back)
            self._time(back, "other backends")
            found += back
        return found

    def _expected_leader(self, backends: list[Cell]) -> Cell | None:
        """By the times of attention alone. None if no row is to be timed ahead of its stage."""
        if self.as_is.status != "pending" or not self.scheduler.can_start_two(self.script):
            return None
        ms = {own: alone.ms for own, alone in self.script.times_alone.items()}
        sound = [cell for cell in backends if cell.id in ms and cell.status == "pending" and self._may_lead(cell)]
        quickest = min(sound, key=lambda cell: ms[cell.id], default=None)
        if quickest and (self.as_is.written_out or ms[self.as_is.id] - ms[quickest.id] > TIE * self.recorded.step_ms):
            return quickest
        return self.as_is if ms or len(backends) == 1 else None

    def _may_lead(self, backend: Cell) -> bool:
        is_the_same_formula = self.as_is.written_out and backend.config.attention in UNFUSED
        return backend is not self.as_is and not backend.is_fragile and not is_the_same_formula

    def _rows_ahead(self, leader: Cell) -> list[Cell]:
        compiled = None if self.habits.compiles_its_model else self._added(leader, _COMPILE)
        in_bf16 = [BF16 | {"attention": name} for name in self._backends_for_bf16(leader)]
        lower = self._added(compiled or leader, in_bf16[0]) if in_bf16 else None
        self.script.check_rows(rows := [row for row in (compiled, lower) if row])
        if compiled and reads_masks(compiled):
            compiled = self._added(leader, self._compiled_in_place_of(leader))
        if lower and reads_masks(lower):
            lower = self._added(compiled or leader, in_bf16[-1])
        if lower and (sound := self._in_place_of_a_fragile(lower, compiled or leader)):
            rows, lower = [row for row in rows if row is not lower], sound
        rows += [row for row in (compiled, lower) if row and row not in rows]
        self.script.check_rows(rows)
        for row in (row for row in (compiled, lower) if row and row.check):
            # The last leaves the GPU the least to do.
            rows += self._later_rows_ahead(row, gpu_may_wait=row is (lower or compiled) or self._is_launch_bound())
        return rows

    def _later_rows_ahead(self, leader: Cell, *, gpu_may_wait: bool) -> list[Cell]:
        """Each builds on the one before. None changes the attention, so the leader's check holds for all."""
        stages: list[tuple[dict[str, Any], bool]] = [
            (_MATMULS, may_gain_by_matmuls(leader)),
            (_GRAPHS, gpu_may_wait and self._can_have_cuda_graphs(leader)),
            (_FUSED, not self.is_uneven),  # or two rows in one start would have to wait for each other's shapes
        ]
        rows = [leader]
        for change, is_likely in stages:
            if is_likely and (row := self._added(rows[-1], change)):
                self.script.take_over_the_check(row, leader)
                rows.append(row)
        return rows[1:]

    def _is_launch_bound(self) -> bool:
        """No step has been profiled yet, so the script's attention stands for it."""
        own = self.script.times_alone.get(self.as_is.id)
        return bool(own and own.launch_ms > own.ms)

    def _not_asked_for(self) -> list[Cell]:
        return [cell for cell in self.script.cells if cell.builds_on and cell.id not in self._asked_for]

    def _faster_row_ahead(self, leader: Cell, *, lowers_precision: bool) -> Cell | None:
        """Compiling can gain nothing in fp32, and much in bf16. And two small gains can add up to one that counts."""
        rows = [x for x in self._not_asked_for() if x.status == "ok" and x.lowers_precision == lowers_precision]
        given_up = {cell.id for cell in self.script.cells if cell.given_up}
        # The stage for the optimizer is still to come, but only for the leaders.
        rows = [row for row in rows if not row.config.train.fused_optimizer or row.builds_on in given_up]
        best = max(rows, key=lambda row: speed_ratio(row, leader), default=None)
        if not best or speed_ratio(best, leader) < 1 + TIE:
            return None
        self._asked_for.add(best.id)
        return best

    def _best_of(self, cells: list[Cell], expected: Cell | None) -> Cell:
        """A tie goes to the `expected` one, whose next rows have been timed already."""
        sound = [cell for cell in cells if cell.status == "ok" and self._may_lead(cell)]
        best = max(sound, key=lambda cell: speed_ratio(cell, self.as_is), default=self.as_is)
        if expected and expected in sound and speed_ratio(best, expected) < 1 + TIE:
            best = expected
        # Attention that is written out takes less memory once it is fused, so a doubt goes to the backend.
        enough = _CLEARLY_SLOWER if self.as_is.written_out else 1 + TIE
        return best if speed_ratio(best, self.as_is) > enough else self.as_is

    def _best_compiled(self, backends: list[Cell], expected: Cell | None) -> Cell:
        """Only eager code pays the host's time for fusing written-out attention, so a loser may win once compiled."""
        best = self._best_of(backends, expected)
        if expected and expected is not best and self.as_is.written_out:
            row = self._existing(self._cell(expected, _COMPILE))
            if row and row.status == expected.status == "ok" and speed_ratio(row, best) > 1 + TIE:
                best = expected
        return self._compiled(best)

    def _compiled(self, leader: Cell) -> Cell:
        if self.habits.compiles_its_model or not (row := self._row(leader, _COMPILE)):
            return leader
        other = None
        if leader is not self.as_is and (row.status == "unsupported" or reads_masks(row)):
            other = self._row(leader, self._compiled_in_place_of(leader))
        elif row.status in ("compile_failed", "crashed") or (row.compile and row.compile.back_to_eager):
            other = self._row(leader, {"compile": {"mode": "inductor", "scope": "block"}})
        return self._best_gain([row, other] if other else [row], leader) or leader

    def _compiled_in_place_of(self, leader: Cell) -> dict[str, Any]:
        is_still_fused = self.as_is.written_out and leader.config.attention != "sdpa"
        return _COMPILE | {"attention": "sdpa" if is_still_fused else AS_IS}

    def _in_lower_precision(self, leader: Cell) -> Cell | None:
        if self.habits.precision != "32-true":
            return None
        if not self.recorded.bf16_is_quicker:
            self.as_is.add_notes(["bf16 was not tried, since a matmul in it is no quicker on this device."])
        if row := self._in_bf16(leader):
            return row
        return self._row_that_gains(leader, _TF32) if self.habits.device == "cuda" else None

    def _in_bf16(self, leader: Cell) -> Cell | None:
        base, tried = self._base_for_bf16(leader), []
        for name in self._sound_ones_first(self._backends_for_bf16(base), base):
            if not (row := self._row(base, BF16 | {"attention": name})):
                break
            tried.append(row)
            # Another backend helps only if this one was the trouble.
            if row.status in ("ok", "wrong") and row.check and not breaks_more(row, base):
                break
        if best := self._best_gain(tried, leader):
            return best
        # Where the host sets the pace, autocast only adds launches until CUDA graphs take them away.
        sound = next((row for row in tried if row.status == "ok"), None)
        graphs = self._with_cuda_graphs(sound) if sound else None
        return graphs if graphs and graphs is not sound and self._gains(graphs, leader) else None

    def _base_for_bf16(self, leader: Cell) -> Cell:
        """If compiling has tied in fp32, and has been timed ahead in bf16, no eager row in bf16 is worth a start."""
        compiled = self._existing(self._cell(leader, _COMPILE))
        if not compiled or compiled.status != "ok" or speed_ratio(compiled, leader) < 1 - TIE:
            return leader
        return compiled if any(x.builds_on == compiled.id and x.lowers_precision for x in self.script.cells) else leader

    def _backends_for_bf16(self, leader: Cell) -> Iterator[str]:
        own = leader.config.attention_name
        if not may_gain_in_bf16(self.recorded) or self.run.out_of_time:
            return
        if not self.recorded.why_no_call:
            times = self._times_in_bf16()
            ms = {cell.config.attention_name: alone.ms for cell, alone in times}
            quickest = min(worth_a_row(times, self.recorded), key=ms.__getitem__, default=own)
            if quickest != own and (own not in ms or ms[own] > _CLEARLY_QUICKER * ms[quickest]):
                yield quickest
            if own not in ms and own != AS_IS:
                own = "sdpa"
        yield own

    def _times_in_bf16(self) -> list[tuple[Cell, AttentionAlone]]:
        known = self.script.times_alone
        return [(cell, known[cell.id]) for cell in self.script.in_bf16 if cell.id in known]

    def _sound_ones_first(self, names: Iterable[str], base: Cell) -> Iterator[str]:
        for name in names:
            row = self._added(base, BF16 | {"attention": name})
            if row and (sound := self._in_place_of_a_fragile(row, base)):
                yield sound.config.attention_name
            yield name

    def _in_place_of_a_fragile(self, row: Cell, base: Cell) -> Cell | None:
        """A backend can run another kernel in bf16, as SDPA does cuDNN's, whose dropout is not the script's."""
        self.script.check_rows([row])
        if not row.check or not row.is_fragile:
            return None
        for name in other_fused_backends(row.config.attention_name, self._times_in_bf16(), self.recorded):
            if not (other := self._added(base, BF16 | {"attention": name})):
                break
            self.script.check_rows([other])
            if other.check and not other.is_fragile and not reads_masks(other):
                why = f"{row.config.attention_name} is fragile there: {'; '.join(row.check.fragile)}"
                self.as_is.add_notes([f"In bf16 the search prefers {name}, since {why}."])
                return other
        return None

    def _with_matmuls(self, leader: Cell) -> Cell:
        if not may_gain_by_matmuls(leader):
            return leader
        return self._row_that_gains(leader, _MATMULS) or leader

    def _can_have_cuda_graphs(self, leader: Cell) -> bool:
        is_compiled = leader.config.compile.enabled or self.habits.compiles_its_model
        return is_compiled and self.habits.device == "cuda" and not self.is_uneven

    def _with_cuda_graphs(self, leader: Cell) -> Cell:
        """They take the launches off the host, and need one shape."""
        if not self._can_have_cuda_graphs(leader):
            return leader
        scope = leader.config.compile.model_dump(include={"scope"}, exclude_defaults=True)
        change = {"compile": _GRAPHS["compile"] | scope}
        if not gpu_waits(leader) and not self._existing(self._cell(leader, change)):  # it may have been timed ahead
            return leader
        return self._row_that_gains(leader, change) or leader

    def _with_a_fused_optimizer(self, leaders: list[Cell]) -> None:
        leaders = [leader for leader in leaders if not leader.config.train.fused_optimizer]
        pairs = [(x, row) for x in leaders if self._optimizer_matters(x) and (row := self._stages_row(x, _FUSED))]
        for leader, row in pairs:
            self.script.take_over_the_check(row, leader)
        self._time([row for _, row in pairs], "fused Adam")
        for leader, row in pairs:
            if row.compile and leader.compile:  # it has found the leader's graphs in the cache
                row.compile.seconds = max(row.compile.seconds, leader.compile.seconds)
            if not saves_gpu_time(row, leader, "optimizer"):
                self._gains(row, leader, by=1.0)  # its gain is often too small for one trial to show

    def _optimizer_matters(self, leader: Cell) -> bool:
        profile = leader.profile
        is_small = profile and profile.phases_ms.get("optimizer", 0) < TIE * profile.total_ms and not gpu_waits(leader)
        if is_small and self.habits.fused_optimizer is False:
            self.as_is.add_notes([f"Fused Adam gets no row where the optimizer takes under {TIE:.0%} of the step."])
        return not is_small

    def _row_that_gains(self, leader: Cell, change: dict[str, Any]) -> Cell | None:
        row = self._row(leader, change)
        return row if row and self._gains(row, leader) else None

    def _best_gain(self, rows: list[Cell], leader: Cell) -> Cell | None:
        """Of several ways to make one change, only the fastest is timed again."""
        gaining = [row for row in rows if self._gains(row, leader)]
        best = max(gaining, key=lambda row: speed_ratio(row, leader), default=None)
        for row in gaining:
            row.given_up = row is not best
        return best

    def _gains(self, row: Cell, leader: Cell, by: float = 1 + TIE) -> bool:
        if row.status != "ok":
            return False
        if len(row.trials) == 1:
            row.given_up = speed_ratio(row, leader) < (_CLEARLY_SLOWER if self.is_uneven else by)
        return not row.given_up

    def _cell(self, leader: Cell, change: dict[str, Any]) -> Cell:
        return with_change(leader, change, self.folder)

    def _row(self, leader: Cell, change: dict[str, Any]) -> Cell | None:
        """Check and time the leader with one more change."""
        if cell := self._stages_row(leader, change):
            self.script.check_rows([cell])
            self._time([cell], self._in_words(cell, leader))
        return cell

    def _stages_row(self, leader: Cell, change: dict[str, Any]) -> Cell | None:
        if cell := self._added(leader, change):
            cell.builds_on = leader.id
            self._asked_for.add(cell.id)
        elif refusal := Changes((refused := self._cell(leader, change)).config, self.habits).refusal:
            self.as_is.add_notes([f"Not tried: {self._in_words(refused, leader)}, since {refusal}."])
        return cell

    def _added(self, leader: Cell, change: dict[str, Any]) -> Cell | None:
        """The run's row with that change. A change that the script cannot get, or has already, has none."""
        new = self._cell(leader, change)
        changes, before = Changes(new.config, self.habits), Changes(leader.config, self.habits)
        if changes.refusal or changes.settings == before.settings or self.run.out_of_time:
            return None
        if not (cell := self._existing(new)):
            self.script.add(cell := new)
            self.scheduler.add(cell, self.script)
        return cell

    def _existing(self, like: Cell) -> Cell | None:
        return next((cell for cell in self.script.cells if cell.id == like.id), None)

    def _in_words(self, row: Cell, leader: Cell) -> str:
        return " and ".join(Changes(row.config, self.habits).words_beyond(Changes(leader.config, self.habits)))

    def _time(self, cells: Iterable[Cell], what: str) -> None:
        if due := [cell for cell in cells if cell.status == "pending" and cell.check]:
            self.scheduler.time(due, title=f"Trying {what}")

    def _forget_the_trials(self) -> None:
        """Where steps differ, only rows that take turns in one start get the same work."""
        for cell in (cell for cell in self.script.cells if cell.status == "ok" and not cell.given_up):
            cell.status, cell.trials = "pending", []
            cell.reason = Cell.model_fields["reason"].default
