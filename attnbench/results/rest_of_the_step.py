"""Findings on the time that a training loses outside attention. Each has its cost, as a share of the time."""

from collections.abc import Callable, Iterator
from statistics import median

from attnbench.numbers import counted, listed, roughly, significant
from attnbench.results.record import Cell, FindingKind, Loader
from attnbench.results.shares import (
    data_share,
    gpu_busy,
    gpu_waits,
    line_shares_of_a_step,
    module_shares_of_a_step,
    other_work_share,
)

_WORTH_TELLING = 0.2
_OTHER_WORK = 0.25
_WORTH_A_FLAG = 0.1  # where the remedy is one line

Costed = Iterator[tuple[float, str]]


def at_most(share: float) -> str:
    return f"up to {significant(1 / max(0.01, 1 - share), 2)}× as fast"


def waits_for_the_loader(cell: Cell) -> bool:
    """Whether the loader takes much of a step and, on a GPU, also explains most of the time that it is idle."""
    share, busy = data_share(cell), gpu_busy(cell)
    return share > _WORTH_TELLING and (busy is None or (gpu_waits(cell) and share > (1 - busy) / 2))


def _host_sets_the_pace(cell: Cell) -> bool:
    return gpu_busy(cell) is None or gpu_waits(cell)


def _other_work(cell: Cell) -> Costed:
    if (share := other_work_share(cell.trials)) > _OTHER_WORK:
        gaps = [trial.left_out_every for trial in cell.trials if trial.left_out_every]
        when = f"about every {roughly(median(gaps))} steps" if gaps else "between its steps"
        evidence = f"the script evaluates, samples or saves {when}. That takes {share:.0%} of the training's time"
        yield share, f"{evidence}, and is in no row's speed. Do it less often, or on less data: {at_most(share)}"


def _restart_share(cell: Cell, loader: Loader) -> float:
    """The share of an epoch that goes to starting the loader's workers."""
    if not (loader.restart_ms and loader.batches):
        return 0.0
    step_ms = median(ms for trial in cell.trials for ms in trial.step_ms)
    start_ms = max(0.0, loader.restart_ms - step_ms)  # without the time for the first batch itself
    return start_ms / (start_ms + step_ms * loader.batches / loader.batches_a_step)


def _loader(cell: Cell) -> Costed:
    assert cell.metrics
    loader, line = (cell.profile.loader, cell.profile.loaders_line) if cell.profile else (None, None)
    if loader and (share := _restart_share(cell, loader)) > _WORTH_A_FLAG:
        assert loader.restart_ms
        wait = f"{significant(loader.restart_ms / 1000, 2)} s for each epoch of {loader.batches:,} batches"
        remedy = "Give the DataLoader persistent_workers=True"
        yield share, f"starting the loader's workers takes about {wait}. {remedy}: {at_most(share)}"
        if share > data_share(cell) / 2:  # the windows' waits are these too
            return
    if waits_for_the_loader(cell):
        share = data_share(cell)
        text = f"the loader takes {significant(share * cell.metrics.step_ms)} ms, {share:.0%} of the step"
        remedy = "Give it workers (num_workers), or prepare the data beforehand"
        if loader and loader.workers:
            text += f", although it has {counted(loader.workers, 'worker')}"
            remedy = "Do less for each sample, prepare the data beforehand, or add workers"
        if line:
            text += f". Most of its work is at {line}, so see whether the training needs that"
        yield share, f"{text}. {remedy}: {at_most(share)}"


def _host_work(cell: Cell) -> Costed:
    if not cell.profile or not _host_sets_the_pace(cell):
        return
    attention = {line for place in cell.written_out for line in place.lines}
    line, share = next((each for each in line_shares_of_a_step(cell).items() if each[0] not in attention), ("", 0.0))
    if share > _WORTH_TELLING:
        remedy = (
            "Do it less often. If it prepares data, do that beforehand, for whole batches, or in a loader's workers"
        )
        yield share, f"the line {line} takes {share:.0%} of the step, outside the model. {remedy}: {at_most(share)}"


def _python_loop(cell: Cell) -> Costed:
    if cell.profile and (loop := cell.profile.python_loop) and loop.share > _WORTH_A_FLAG and _host_sets_the_pace(cell):
        evidence = f"{loop.where} runs {loop.runs:,} times a step, in a Python loop that takes {loop.share:.0%} of it"
        remedy = "Compute that on whole tensors, or less often if it is only a metric"
        yield loop.share, f"{evidence}, and any backward pass comes on top. {remedy}"


def _anomaly_detection(cell: Cell) -> Costed:
    if cell.profile and (share := cell.profile.anomaly_share):
        evidence = f"autograd's anomaly detection is on, and takes {share:.0%} of the step"
        remedy = "Once you have found your NaN, take out set_detect_anomaly or detect_anomaly"
        yield share, f"{evidence}. {remedy}: {at_most(share)}"


def _ignored_labels(cell: Cell) -> Costed:
    if not cell.profile or not (ignored := cell.profile.ignored_labels):
        return
    shares = module_shares_of_a_step(cell)
    parts = [part for part in ignored.parts if part in shares]
    share = sum(shares[part] for part in parts)
    if (cost := ignored.share * share) > _WORTH_A_FLAG:
        evidence = f"the loss at {ignored.where} ignores {ignored.share:.0%} of its labels"
        work = f"{listed(parts)}, with {share:.0%} of the step, compute those places too"
        remedy = "Select the places that have a label before the output layer"
        yield cost, f"{evidence}, but {work}. {remedy}: {at_most(cost)}"


FINDERS: dict[FindingKind, Callable[[Cell], Costed]] = {
    "other_work": _other_work,
    "input_bound": _loader,
    "host_work": _host_work,
    "python_loop": _python_loop,
    "anomaly_detection": _anomaly_detection,
    "ignored_labels": _ignored_labels,
}
