"""What the recorded calls say before any window is timed: how much there is to gain, and which backends cannot win."""

import math
from dataclasses import replace
from pathlib import Path

from attnbench.attention.catalog import AS_IS, BUILT_IN, UNFUSED
from attnbench.config import roles
from attnbench.processes.child import Launched
from attnbench.processes.messages import AttentionAlone, CellJob, Failed, Recorded, Task
from attnbench.results.ranking import partition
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
) -> dict[str, AttentionAlone]:
    """Give the times by the cells' ids. The cells `in_bf16` are no rows, and only get times."""
    as_is, candidates = _as_is_and_candidates(cells)
    if not (as_is or in_bf16) or recorded.why_no_call:
        return {}
    run.stage("Trying each backend on its calls")
    found, refusals = _times_alone(run, [*filter(None, [as_is]), *candidates, *in_bf16], recording)
    for cell in (cell for cell in candidates if cell.id in refusals):
        run.fail(cell, refusals[cell.id], quietly=True)  # it will have no row
    if not as_is or as_is.id not in found:
        return {cell.id: found[cell.id] for cell in in_bf16 if cell.id in found}
    return found


def _as_is_and_candidates(cells: list[Cell]) -> tuple[Cell | None, list[Cell]]:
    """Only a built-in backend that nobody named can lose its row."""
    as_is = next((cell for cell in cells if roles.is_unchanged(cell.config)), None)
    return as_is, [cell for cell in cells if as_is and cell.by_default and cell.config.attention in BUILT_IN]


def that_cannot_win(cells: list[Cell], found: dict[str, AttentionAlone], recorded: Recorded) -> dict[str, str]:
    """Give the reasons by the cells' ids. Ask again once a backend has failed, since it then beats no other."""
    as_is, candidates = _as_is_and_candidates(cells)
    if not as_is or as_is.id not in found:
        return {}
    own, margin = found[as_is.id], _MARGIN[recorded.habits.device]
    if recorded.written_out:  # a backend with the kernels of the script's other calls still fuses that attention
        own = replace(own, kernels=frozenset())
    times = [(cell, found[cell.id]) for cell in candidates if cell.id in found and cell.status in ("ok", "pending")]
    step_ms = math.inf if recorded.tuned_compile else recorded.step_ms  # CUDA graphs would take the launches away
    reasons = {cell.id: why for cell, alone in times if (why := why_it_cannot_win(alone, own, margin, step_ms))}
    reasons |= _with_anothers_kernels([each for each in times if each[0].id not in reasons], recorded)
    reasons |= _behind_another([each for each in times if each[0].id not in reasons], margin)
    others = [(alone.ms, cell.id) for cell, alone in times if alone.kernels and alone.kernels != own.kernels]
    # Where steps differ, the recorded calls hide some costs, such as cuDNN's plan for each new shape.
    if recorded.is_uneven and others and all(x in reasons for _, x in others):
        del reasons[min(others)[1]]
    return reasons


def worth_a_row(times: list[tuple[Cell, AttentionAlone]], recorded: Recorded) -> list[str]:
    """Name the backends that neither run another's kernels, nor add a whole step's time in launches."""
    twins = _with_anothers_kernels(times, recorded)
    least = min((alone for _, alone in times), key=lambda alone: alone.launch_ms, default=None)
    return [
        cell.config.attention_name
        for cell, alone in times
        if least and cell.id not in twins and not _is_too_slow_to_launch(alone, least, recorded.step_ms)
    ]


def other_fused_backends(name: str, times: list[tuple[Cell, AttentionAlone]], recorded: Recorded) -> list[str]:
    """Name those that are worth a row and do not run this backend's kernels, the quickest first."""
    by_name = {cell.config.attention_name: alone for cell, alone in times}
    kernels = by_name[name].kernels if name in by_name else frozenset()
    others = [each for each in worth_a_row(times, recorded) if each not in (name, AS_IS, *UNFUSED)]
    return sorted((x for x in others if not kernels or by_name[x].kernels != kernels), key=lambda x: by_name[x].ms)


def _with_anothers_kernels(times: list[tuple[Cell, AttentionAlone]], recorded: Recorded) -> dict[str, str]:
    """Of the backends that run the same kernels, the first keeps its row, unless another is clearly quicker."""
    reasons, margin = dict[str, str](), _MARGIN[recorded.habits.device]
    for alike in partition((each for each in times if each[1].kernels), lambda each: each[1].kernels).values():
        least = min(alone.ms + alone.launch_ms for _, alone in alike)
        kept = next(cell for cell, alone in alike if alone.ms + alone.launch_ms <= (1 + margin) * least)
        why = f"{kept.config.attention_name} runs those very kernels"
        reasons |= {cell.id: why for cell, _ in alike if cell is not kept}
    return reasons


def _behind_another(times: list[tuple[Cell, AttentionAlone]], margin: float) -> dict[str, str]:
    if not (sound := [each for each in times if not each[0].is_fragile]):
        return {}
    quickest, least = min(sound, key=lambda each: each[1].ms)
    name = quickest.config.attention_name
    return {
        cell.id: f"by itself, that attention takes {alone.ms / least.ms:.1f}× as long as {name}"
        for cell, alone in times
        if _loss_ms(alone, least) > margin * least.ms
    }


def _loss_ms(backend: AttentionAlone, other: AttentionAlone) -> float:
    """Where the host sets the pace, a backend that is quicker to launch can win with slower kernels."""
    return backend.ms - other.ms - max(0.0, other.launch_ms - backend.launch_ms)


def why_it_cannot_win(backend: AttentionAlone, as_is: AttentionAlone, margin: float, step_ms: float) -> str | None:
    # Launches do not count here: a backend can only seem quicker to launch the script's own kernels.
    if backend.kernels and backend.kernels == as_is.kernels and backend.ms > (1 - margin) * as_is.ms:
        return "the script runs those very kernels already"
    if _loss_ms(backend, as_is) > margin * as_is.ms:
        why = "".join(f" ({path})" for path in backend.slow_paths)
        return f"by itself, that attention takes {backend.ms / as_is.ms:.1f}× as long as the script's own{why}"
    if _is_too_slow_to_launch(backend, as_is, step_ms):
        return "the host takes longer to launch that attention than the whole step takes now"
    return None


def _is_too_slow_to_launch(backend: AttentionAlone, other: AttentionAlone, step_ms: float) -> bool:
    return backend.launch_ms - other.launch_ms > step_ms
