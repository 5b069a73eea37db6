"""Where a row that is far behind loses its time, from its profile beside the leader's."""

from attnbench.numbers import significant
from attnbench.nvml import POWER_CAP
from attnbench.results.ranking import speed_ratio, standings_of
from attnbench.results.record import Cell, Results, compute_different_functions
from attnbench.results.statistics import TIE

_FAR_BEHIND = 1.5
_WORTH_NAMING = 0.15  # of the difference
_SLOWEST_CLOCK = 0.8  # at the power cap, over that of a rested card


def gaps_to_the_leaders(results: Results) -> dict[str, str]:
    pairs = ((cell, standing.best) for standing in standings_of(results).values() for cell, _ in standing.others)
    return {cell.id: gap for cell, leader in pairs if (gap := _gap(cell, leader))}


def gaps_to_softmax(results: Results) -> dict[str, str]:
    """For the fastest linear attention of a group, where even that loses to a baseline with softmax."""
    cells, gaps = {cell.id: cell for cell in results.cells}, {}
    for cell in (standing.best for standing in standings_of(results).values()):
        if not ((versus := cell.vs_baseline) and cell.causes and cell.causes.linear):
            continue
        theirs = cells[versus.cell].causes if versus.cell in cells else None
        is_behind = versus.verdict == "slower" or (versus.verdict is None and versus.ratio < 1 - TIE)
        if is_behind and theirs and not theirs.linear:
            gaps[cell.id] = (
                f"softmax is {1 / versus.ratio:.2f}× as fast on rows this short. Linear attention gains only on longer "
                "ones, where a token costs it no more and softmax ever more. A sweep of data.seq_len shows from where"
            )
    return gaps


def ran_at_lower_clocks(cell: Cell) -> bool:
    """Whether the power cap explains why the timed step is longer than the profile, which is too short to be capped."""
    if not (cell.metrics and (profile := cell.profile) and profile.launch_ms):
        return False
    capped = all(trial.power and POWER_CAP in trial.power.limited_by for trial in cell.trials)
    return capped and max(profile.launch_ms, _SLOWEST_CLOCK * cell.metrics.step_ms) < profile.total_ms


def _gap(cell: Cell, leader: Cell) -> str | None:
    if not (cell.metrics and leader.metrics and cell.profile and leader.profile):
        return None
    if (ratio := speed_ratio(leader, cell)) <= _FAR_BEHIND:
        return None
    # The leader's parts are scaled to as many tokens as this cell's step has.
    scale = cell.metrics.step_ms / ratio / leader.metrics.step_ms
    by_attention = cell.profile.attention_ms is not None and leader.profile.attention_ms is not None
    ours, theirs = _parts(cell, by_attention), {name: scale * ms for name, ms in _parts(leader, by_attention).items()}
    lost = {name: ours[name] - theirs[name] for name in ours}
    worst, *others = sorted(lost, key=lambda name: -lost[name])
    named = [worst, *(name for name in others if lost[name] > _WORTH_NAMING * sum(lost.values()))]
    if cell.config.op and named == [(cell.config.pass_, "whole")]:
        return None  # the operator's row times nothing but that pass, so naming it would say nothing
    places = "; ".join(
        f"{_name(*part)} ({significant(ours[part])} ms against {significant(theirs[part])})" for part in named
    )
    whose = leader.config.attention_name + (", compiled" if leader.is_compiled and not cell.is_compiled else "")
    whose += ", a different function" if compute_different_functions(cell, leader) else ""
    return (
        f"it is {ratio:.1f}× as slow as the fastest row ({whose}). "
        f"Scaled to the timed steps and the same tokens, it loses the time in {places}"
    )


def _name(phase: str, piece: str) -> str:
    passes = {"whole": "the {} pass", "attention": "attention's {} pass", "rest": "the rest of the {} pass"}
    others = {"data": "loading and planning", "optimizer": "the optimizer", "idle": "waiting for the host"}
    return others.get(phase) or passes[piece].format(phase)


def _parts(cell: Cell, by_attention: bool) -> dict[tuple[str, str], float]:
    """Split a timed step's milliseconds by phase, and each pass into attention and the rest if `by_attention`."""
    assert cell.metrics
    assert cell.profile
    profile, step_ms = cell.profile, cell.metrics.step_ms
    # On CPU the profile is the whole step, taken at another moment. On a GPU it is the kernels' part of it.
    scale = step_ms / max(profile.total_ms, 1e-9)
    if profile.launches and not ran_at_lower_clocks(cell):
        scale = min(1.0, scale)
    phases: dict[str, float] = {phase: scale * ms for phase, ms in profile.phases_ms.items()}
    parts = {(phase, "whole"): phases.get(phase, 0.0) for phase in ("data", "optimizer")}
    for phase, inside in (("forward", profile.attention_forward_ms), ("backward", profile.attention_backward_ms)):
        whole = phases.get(phase, 0.0)
        if by_attention:
            parts[phase, "attention"] = attention = min(whole, scale * (inside or 0.0))
            parts[phase, "rest"] = whole - attention
        else:
            parts[phase, "whole"] = whole
    return parts | {("idle", "whole"): max(0.0, step_ms - sum(parts.values()))}
