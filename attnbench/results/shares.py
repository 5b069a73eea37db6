"""The shares of a cell's time that several findings and tables rest on."""

from statistics import fmean

from attnbench.results.gaps import ran_at_lower_clocks
from attnbench.results.record import Cell, Trial

_BUSY = 0.8  # of a step; a GPU below it waits for something
_SURELY_BUSY = 0.9  # between the two it may only be clocks or batches that differ from the profile's
_NO_HEADROOM = 0.75  # the host's time to launch a step, over the GPU's to run it


def gpu_busy(cell: Cell) -> float | None:
    """The share of a timed step in which kernels run."""
    if not (cell.metrics and cell.profile and cell.profile.launches):
        return None
    return cell.profile.total_ms / cell.metrics.step_ms


def gpu_waits(cell: Cell) -> bool:
    if (busy := gpu_busy(cell)) is None or ran_at_lower_clocks(cell):
        return False
    assert cell.profile
    tight = (cell.profile.launch_ms or 0) > _NO_HEADROOM * cell.profile.total_ms
    return busy < (_SURELY_BUSY if tight else _BUSY)


def may_gain_by_cuda_graphs(cell: Cell) -> bool:
    """Not if it has them, by its settings or its script's, or would need one for each of its script's shapes."""
    has_them = cell.config.compile.cuda_graphs or (cell.compile and cell.compile.cuda_graphs)
    return not has_them and not (cell.habits and cell.habits.changing_sizes)


def data_share(cell: Cell) -> float:
    return sum(trial.data_seconds for trial in cell.trials) / sum(trial.seconds for trial in cell.trials)


def other_work_share(trials: list[Trial]) -> float:
    """The share of a script's time for evaluating, sampling and saving. A short start may not get to any."""
    telling = [trial for trial in trials if trial.left_out_every] or trials
    return fmean(x.left_out_share or sum(x.left_out_ms) / (sum(x.left_out_ms) + 1000 * x.seconds) for x in telling)


def module_shares_of_a_step(cell: Cell) -> dict[str, float]:
    """The profile has them as shares of the two passes."""
    if not cell.profile or not cell.profile.module_shares:
        return {}
    passes = passes_share(cell)
    return {name: share * passes for name, share in cell.profile.module_shares.items()}


def phase_share(cell: Cell, ms: float) -> float:
    """On CPU the phases are those of the quickest of a few steps, so they are taken as shares of that one."""
    assert cell.metrics
    assert cell.profile
    return ms / (cell.metrics.step_ms if cell.profile.launches else cell.profile.total_ms)


def line_shares_of_a_step(cell: Cell) -> dict[str, float]:
    """On a GPU, the host's time at a line costs the step only as much as the GPU stands idle."""
    assert cell.profile
    if (busy := gpu_busy(cell)) is None:
        return cell.profile.line_shares
    waits = {event.where for event in cell.profile.host_syncs}
    shares = {line: share for line, share in cell.profile.line_shares.items() if line not in waits}
    idle = max(0.0, 1 - busy)
    return {line: share * min(1.0, idle / sum(shares.values())) for line, share in shares.items() if share}


def passes_share(cell: Cell) -> float:
    """The share of the forward and backward pass. On CPU, the former includes the user's lines outside the model."""
    profile = cell.profile
    assert profile
    passes = phase_share(cell, profile.phases_ms.get("forward", 0) + profile.phases_ms.get("backward", 0))
    return max(0.0, passes - (0 if profile.launches else sum(profile.line_shares.values())))
