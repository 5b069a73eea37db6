"""What the recorded calls say before any window is timed: how much there is to gain, and which backends cannot win."""

import math
from pathlib import Path

from attnbench.attention.catalog import BUILT_IN
from attnbench.config import roles
from attnbench.processes.child import Launched
from attnbench.processes.messages import AttentionAlone, CellJob, Failed, Recorded, Task
from attnbench.results.record import Cell
from attnbench.runner.side_by_side import answers
from attnbench.runner.state import RunState

# A call that is timed alone differs from one inside the model by about so much. The CPU's clock scatters more.
_MARGIN = {"cuda": 0.1, "cpu": 0.3}


def _times_alone(
    run: RunState, cells: list[Cell], recording: Path
) -> tuple[dict[str, AttentionAlone], dict[str, Failed]]:
    """Time the recorded calls under each cell's backend. Give the times, and the refusals, by the cells' ids."""

    def start(cell: Cell, at_once: int) -> Launched:
        return run.start(CellJob(Task.TIME_ALONE, run.workplace, cell.id, cell.config, recording=recording))

    found, refusals = {}, {}
    for cell, answer in answers(cells, run.capacity, start):
        if isinstance(answer, AttentionAlone):
            found[cell.id] = answer
        elif isinstance(answer, Failed) and answer.status in ("missing", "unsupported"):
            refusals[cell.id] = answer  # any other failure is for the check to explain
    return found, refusals


def time_attention_alone(
    run: RunState, cells: list[Cell], in_bf16: list[Cell], recording: Path, recorded: Recorded
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the milliseconds of each cell's attention, and why some cells cannot win. Both are by the cells' ids.

    Only a built-in backend that nobody named can lose its row. The cells `in_bf16` are no rows, and only get times.
    """
    as_is = next((cell for cell in cells if roles.is_unchanged(cell.config)), None)
    candidates = [cell for cell in cells if as_is and cell.by_default and cell.config.attention in BUILT_IN]
    if not (as_is or in_bf16) or recorded.why_no_call:
        return {}, {}
    run.stage("Trying each backend on its calls")
    found, refusals = _times_alone(run, [*filter(None, [as_is]), *candidates, *in_bf16], recording)
    for cell in (cell for cell in candidates if cell.id in refusals):
        run.fail(cell, refusals[cell.id], quietly=True)  # it will have no row
    times = {cell.id: found.pop(cell.id).ms for cell in in_bf16 if cell.id in found}
    if not as_is or as_is.id not in found:
        return times, {}
    times |= {cell: alone.ms for cell, alone in found.items()}
    own = found.pop(as_is.id)
    margin = _MARGIN[run.results.environment.device.type]
    step_ms = math.inf if recorded.tuned_compile else recorded.step_ms  # CUDA graphs would take the launches away
    reasons = {cell: why for cell, alone in found.items() if (why := why_it_cannot_win(alone, own, margin, step_ms))}
    if recorded.written_out:  # nearly every backend beats that, and few can beat the others
        left = [(cell, found[cell.id]) for cell in candidates if cell.id in found and cell.id not in reasons]
        reasons |= _behind_another(left, margin) if left else {}
    others = [cell for cell, alone in found.items() if alone.kernels and alone.kernels != own.kernels]
    # Where steps differ, the recorded calls hide some costs, such as cuDNN's plan for each new shape.
    if (recorded.shapes_change or recorded.calls_change) and others:
        reasons.pop(min(others, key=lambda cell: found[cell].ms), None)
    return times, reasons


def _behind_another(times: list[tuple[Cell, AttentionAlone]], margin: float) -> dict[str, str]:
    reasons, kept = {}, dict[frozenset[str], str]()
    quickest, least = min(times, key=lambda each: each[1].ms)
    if least.kernels:  # of those that run them, the first keeps its row
        quickest = next(cell for cell, alone in times if alone.kernels == least.kernels)
    for cell, alone in times:
        if alone.kernels in kept:
            reasons[cell.id] = f"{kept[alone.kernels]} runs those very kernels"
        elif alone.ms - least.ms - max(0.0, least.launch_ms - alone.launch_ms) > margin * least.ms:
            name = quickest.config.attention_name
            reasons[cell.id] = f"by itself, that attention takes {alone.ms / least.ms:.1f}× as long as {name}"
        elif alone.kernels:
            kept[alone.kernels] = cell.config.attention_name
    return reasons


def why_it_cannot_win(backend: AttentionAlone, as_is: AttentionAlone, margin: float, step_ms: float) -> str | None:
    """Where the host sets the pace, a backend that is quicker to launch can win with slower kernels."""
    loss = backend.ms - as_is.ms - max(0.0, as_is.launch_ms - backend.launch_ms)
    if backend.kernels and backend.kernels == as_is.kernels and loss > -margin * as_is.ms:
        return "the script runs those very kernels already"
    if loss > margin * as_is.ms:
        why = "".join(f" ({path})" for path in backend.slow_paths)
        return f"by itself, that attention takes {backend.ms / as_is.ms:.1f}× as long as the script's own{why}"
    if backend.launch_ms - as_is.launch_ms > step_ms:
        return "the host takes longer to launch that attention than the whole step takes now"
    return None
