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


def time_attention_alone(
    run: RunState, cells: list[Cell], recording: Path, recorded: Recorded
) -> tuple[float | None, dict[str, str]]:
    """Return the milliseconds of the script's own attention, and why some cells cannot win, by their ids.

    Only a built-in backend that nobody named can lose its row.
    """

    def start(cell: Cell, at_once: int) -> Launched:
        return run.start(CellJob(Task.TIME_ALONE, run.workplace, cell.id, cell.config, recording=recording))

    as_is = next((cell for cell in cells if roles.is_unchanged(cell.config)), None)
    if as_is is None:
        return None, {}
    candidates = [cell for cell in cells if cell.by_default and cell.config.attention in BUILT_IN]
    run.stage("Trying each backend on its calls")
    found = {}
    for cell, answer in answers([as_is, *candidates], run.capacity, start):
        if isinstance(answer, AttentionAlone):
            found[cell.id] = answer
        elif isinstance(answer, Failed) and answer.status in ("missing", "unsupported") and cell is not as_is:
            run.fail(cell, answer)  # any other failure is for the check to explain
    if (own := found.pop(as_is.id, None)) is None:
        return None, {}
    margin = _MARGIN[run.results.environment.device.type]
    step_ms = math.inf if recorded.tuned_compile else recorded.step_ms  # CUDA graphs would take the launches away
    reasons = {cell: why for cell, alone in found.items() if (why := why_it_cannot_win(alone, own, margin, step_ms))}
    others = [cell for cell, alone in found.items() if alone.kernels and alone.kernels != own.kernels]
    # Where steps differ, the recorded calls hide some costs, such as cuDNN's plan for each new shape.
    if (recorded.shapes_change or recorded.calls_change) and others:
        reasons.pop(min(others, key=lambda cell: found[cell].ms), None)
    return own.ms, reasons


def why_it_cannot_win(backend: AttentionAlone, as_is: AttentionAlone, margin: float, step_ms: float) -> str | None:
    """Where the host sets the pace, a backend that is quicker to launch can win with slower kernels."""
    loss = backend.ms - as_is.ms - max(0.0, as_is.launch_ms - backend.launch_ms)
    if backend.kernels and backend.kernels == as_is.kernels and loss > -margin * as_is.ms:
        return "the script runs those very kernels already"
    if loss > margin * as_is.ms:
        return f"by itself, that attention takes {backend.ms / as_is.ms:.1f}× as long as the script's own"
    if backend.launch_ms - as_is.launch_ms > step_ms:
        return "the host takes longer to launch that attention than the whole step takes now"
    return None
