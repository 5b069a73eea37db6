"""Who is compared with whom, who may be the best, and who needs another trial."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import TypeVar

from attnbench.config import roles
from attnbench.results.record import (
    Cell,
    Comparison,
    Method,
    Results,
    StoredStanding,
    Unit,
    Verdict,
    common_unit,
    compute_different_functions,
)
from attnbench.results.statistics import ALPHA, TIE, Estimate, SharedRounds, judge_by_welch, mean_interval, next_look

AnyCell = TypeVar("AnyCell")  # planned, or with results
Key = TypeVar("Key")


def choose_units(cells: list[Cell]) -> None:
    """Rank a group in tokens a second if all its measured trials have tokens, and otherwise in steps a second."""
    in_steps = {cell.group for cell in cells if cell.status == "ok" and not all(trial.tokens for trial in cell.trials)}
    for cell in cells:
        cell.unit = "steps" if cell.group in in_steps else "tokens"


def speeds(cell: Cell, unit: Unit) -> list[float]:
    return [trial.speed(unit) for trial in cell.trials]


def speed_ratio(ours: Cell, theirs: Cell) -> float:
    unit = common_unit((ours, theirs))
    return geometric_mean(speeds(ours, unit)) / geometric_mean(speeds(theirs, unit))


def ranked_speeds(cell: Cell, unit: Unit) -> list[float]:
    """Give a cell's speeds. In merged shards they are levelled, so that the cards' own paces do not count."""
    pairs = zip(cell.levelled_speeds, cell.trials, strict=False)
    return [speed * (trial.speed(unit) / trial.speed(cell.unit)) for speed, trial in pairs] or speeds(cell, unit)


def partition(cells: Iterable[AnyCell], key: Callable[[AnyCell], Key]) -> dict[Key, list[AnyCell]]:
    parts = defaultdict(list)
    for cell in cells:
        parts[key(cell)].append(cell)
    return parts


class Judge:
    """Compares the measured cells of a run, or of merged shards."""

    def __init__(self, cells: list[Cell], max_trials: int, method: Method) -> None:
        self.max_trials, self.method = max_trials, method
        self.groups = partition((cell for cell in cells if cell.status == "ok"), lambda cell: cell.group)
        self.runners_up = max(1, sum(len(group) - 1 for group in self.groups.values()))
        self._rounds: dict[frozenset[str], SharedRounds] = {}

    def __call__(self, ours: Cell, theirs: Cell, comparisons: int) -> Estimate:
        if any(trial.had_other_work for cell in (ours, theirs) for trial in cell.trials):
            return Estimate(speed_ratio(ours, theirs), None, None)
        if self.method == "welch":
            unit = common_unit((ours, theirs))
            return judge_by_welch(ranked_speeds(ours, unit), ranked_speeds(theirs, unit), self.max_trials, comparisons)
        return self._rounds_of(ours.group, theirs.group).judge(ours.id, theirs.id, comparisons)

    def level(self, cell: Cell) -> float:
        """What the cells of a group are ordered by."""
        if self.method == "welch":
            return geometric_mean(ranked_speeds(cell, cell.unit))
        return self._rounds_of(cell.group).level(cell.id)

    def _rounds_of(self, *groups: str) -> SharedRounds:
        if (key := frozenset(groups)) not in self._rounds:
            cells = [cell for group in sorted(key) for cell in self.groups[group]]
            unit = common_unit(cells)
            self._rounds[key] = SharedRounds({cell.id: ranked_speeds(cell, unit) for cell in cells}, self.max_trials)
        return self._rounds[key]


def against_baselines(cells: list[Cell], max_trials: int, method: Method = "rounds") -> dict[str, Comparison]:
    judge = Judge(cells, max_trials, method)
    measured = {cell.id: cell for cell in cells if cell.status == "ok"}
    references: dict[str, Cell] = {}
    for named, family in partition(measured.values(), lambda cell: cell.baseline).items():
        references |= dict.fromkeys((cell.id for cell in family), measured.get(named, family[0]))
    count = max(1, sum(reference.id != own for own, reference in references.items()))
    comparisons = {}
    for own, reference in references.items():
        cell = measured[own]
        estimate = judge(cell, reference, count)
        comparisons[own] = Comparison(
            ratio=estimate.ratio,
            ci=None if cell is reference else estimate.ci,
            verdict="baseline" if cell is reference else estimate.verdict,
            cell=reference.id,
            stand_in=reference.id != cell.baseline,
            different_function=compute_different_functions(cell, reference),
        )
    return comparisons


@dataclass(frozen=True)
class Standing:
    """The measured cells of one group, each with its verdict against the leaders."""

    best: Cell
    others: list[tuple[Cell, Verdict | None]]
    recommended: Cell  # for a script, among the rows that keep its precision
    in_lower_precision: Cell | None = None  # a row that is faster still

    @property
    def contenders(self) -> list[Cell]:
        """The best, and all that were not shown to be slower."""
        return [self.best, *(cell for cell, verdict in self.others if verdict != "slower" and not cell.given_up)]


def standings(cells: list[Cell], max_trials: int, method: Method = "rounds") -> dict[str, Standing]:
    judge = Judge(cells, max_trials, method)
    return {name: _standing(group, judge) for name, group in judge.groups.items()}


def store_standings(results: Results) -> None:
    results.standings = {
        group: StoredStanding(
            best=standing.best.id,
            recommended=standing.recommended.id,
            in_lower_precision=standing.in_lower_precision.id if standing.in_lower_precision else None,
            others={cell.id: verdict for cell, verdict in standing.others},
        )
        for group, standing in standings(results.cells, results.measure.trials, results.method).items()
    }


def standings_of(results: Results) -> dict[str, Standing]:
    """Return the stored standings. Schema 1 stored none, so its are computed with its own method."""
    if results.standings is None:
        return standings(results.cells, results.measure.trials, results.method)
    cells = {cell.id: cell for cell in results.cells}
    return {
        group: Standing(
            cells[stored.best],
            [(cells[own], verdict) for own, verdict in stored.others.items()],
            cells[stored.recommended],
            cells.get(stored.in_lower_precision or ""),
        )
        for group, stored in results.standings.items()
    }


def _standing(group: list[Cell], judge: Judge) -> Standing:
    comparisons = judge.runners_up
    best, *rest = sorted(group, key=lambda cell: (cell.given_up, -judge.level(cell)))
    # If the best one's trials scatter, nothing is shown to be slower than it. A steady runner-up can still show that.
    surest = max((best, *rest), key=lambda cell: _lowest_plausible_speed(cell, comparisons))
    leaders = [best] if surest is best else [best, surest]

    def verdict(cell: Cell) -> Verdict | None:
        verdicts = [judge(cell, leader, comparisons).verdict for leader in leaders]
        return "slower" if "slower" in verdicts else verdicts[0]

    others = [(cell, verdict(cell)) for cell in rest]
    chosen, own = _recommended(best, others, judge), [cell for cell in group if not cell.lowers_precision]
    if not chosen.lowers_precision or not own:
        return Standing(best, others, chosen)
    as_now = _standing(own, judge).recommended
    return Standing(best, others, as_now, chosen if judge.level(chosen) - judge.level(as_now) > TIE else None)


def _recommended(best: Cell, others: list[tuple[Cell, Verdict | None]], judge: Judge) -> Cell:
    """Choose the best cell, or a sound one that may tie with a fragile best. `as_is` stays unless that is faster."""
    sound = (cell for cell, verdict in others if verdict in ("tied", "undecided") and not cell.is_fragile)
    chosen = next(sound, best) if best.is_fragile else best
    ranked = [best, *(cell for cell, _ in others)]
    as_is = next((cell for cell in ranked if roles.is_unchanged(cell.config)), None)
    if as_is is None:
        return chosen

    def is_faster(cell: Cell) -> bool:
        estimate = judge(cell, as_is, judge.runners_up)
        return estimate.verdict in ("faster", "undecided") and bool(estimate.ci and estimate.ci[0] > 1)

    # The best one's trials may scatter too much to show what a steadier runner-up's do.
    candidates = [chosen, *(cell for cell in ranked if not cell.is_fragile)]
    return next((cell for cell in candidates if cell is not as_is and is_faster(cell)), as_is)


def _lowest_plausible_speed(cell: Cell, comparisons: int) -> float:
    """The lower end of a cell's speed, at the verdicts' strictness, which a few scattered trials pull far down."""
    _, interval = mean_interval(ranked_speeds(cell, cell.unit), ALPHA / comparisons)
    return interval[0] if interval else 0.0


def _is_open(estimate: Estimate | Comparison) -> bool:
    """Whether more trials are due. An interval that excludes 1 needs none, since near 2% no verdict may ever come."""
    return estimate.verdict == "undecided" and (not estimate.ci or estimate.ci[0] <= 1 <= estimate.ci[1])


def _built_on_by(cell: Cell, group: list[Cell]) -> set[str]:
    """The ids of the rows that a search has gone through to this one, without the script as it is."""
    leader = next((each for each in group if each.id == cell.builds_on and not roles.is_unchanged(each.config)), None)
    return {leader.id} | _built_on_by(leader, group) if leader else set()


def _overtaken_stages(standing: Standing, group: list[Cell], judge: Judge) -> set[str]:
    """The ids of the rows that a faster, recommended row of their precision builds on. None can become an answer."""
    return {
        cell.id
        for answer in filter(None, (standing.recommended, standing.in_lower_precision))
        for cell in group
        if cell.id in _built_on_by(answer, group)
        and cell.lowers_precision == answer.lowers_precision
        and judge.level(cell) < judge.level(answer)
    }


def is_finished(results: Results) -> bool:
    cells = results.cells
    is_open = any(cell.status == "pending" or cell.search_is_due for cell in cells)
    return not is_open and not next_round(cells, results.measure.trials)


def next_round(cells: list[Cell], max_trials: int) -> list[Cell]:
    """Choose which summarised cells to time next: all until the first verdicts, then those that are undecided."""
    given_up = {cell.id for cell in cells if cell.given_up}  # they count among the comparisons, as for the verdicts
    alive = [cell for cell in cells if cell.status == "ok" or (cell.status == "pending" and cell.check)]
    alive = [cell for cell in alive if cell.id not in given_up]
    first_look = next_look(max_trials, done=0)
    due = [cell for cell in alive if len(cell.trials) < first_look]
    if not due:
        comparisons, judge = against_baselines(cells, max_trials), Judge(cells, max_trials, "rounds")
        undecided = {own for own, comparison in comparisons.items() if _is_open(comparison)} - given_up
        for group in judge.groups.values():
            standing = _standing(group, judge)
            undecided -= _overtaken_stages(standing, group, judge)
            # A search's last change stays whether or not its gain is sure, so more rounds would change no answer.
            stages = _built_on_by(standing.best, group)
            for cell, verdict in standing.others:
                is_a_rival = verdict == "undecided" and cell.id not in stages | given_up
                if is_a_rival and _is_open(judge(cell, standing.best, judge.runners_up)):
                    undecided |= {cell.id, standing.best.id}
        undecided |= {comparisons[own].cell for own in undecided}
        due = [cell for cell in alive if cell.id in undecided and len(cell.trials) < max_trials]
    fewest = min((len(cell.trials) for cell in due), default=0)
    return [cell for cell in due if len(cell.trials) == fewest]
