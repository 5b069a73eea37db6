"""Gets a cell ready for its trials: refusal, the cold compile, and both parts of the check."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from attnbench.attention.problem import Call
from attnbench.config.schema import CompileSettings
from attnbench.data.batch import Batch
from attnbench.data.sources import data_notes
from attnbench.loop.compile_log import CompileLog
from attnbench.loop.tuning import let_inductor_take, tuning_lock
from attnbench.processes.messages import CellJob, Prepared
from attnbench.profiling.hazards import layout_copies
from attnbench.profiling.memory import forget_peak, projected_footprint
from attnbench.profiling.trace import synchronize
from attnbench.results.record import Check, Compile, Footprint
from attnbench.verify.block_lists import ignored_lists
from attnbench.verify.calls import CallCheck, idle_keys_of, remarks_on, rivals_for
from attnbench.verify.causes import causes_of, causes_of_own_calls, size_limits_as_refusals
from attnbench.verify.documents import leak_between_documents
from attnbench.verify.leaks import UntestedError, untested_note
from attnbench.verify.model_check import (
    Candidate,
    candidate_of,
    check_forward,
    check_live_calls,
    check_model,
    gradients,
    nudge_zeros,
)
from attnbench.verify.model_slips import slips_of
from attnbench.verify.slips import Slips
from attnbench.workloads.base import AsIs
from attnbench.workloads.model import ModelWorkload
from attnbench.workloads.set_up import accepted_backend, set_up
from attnbench.workloads.steppable import SteppableWorkload

# A CUDA graph is first replayed in the third step. Changing lengths need more to show their recompiles.
_STEPS_OF_ONE_SHAPE = 3
_STEPS_OF_CHANGING_SHAPES = 10
_REFERENCE_ACTIVATIONS = 24 << 30
_REFERENCE_BYTES_A_WEIGHT = 32  # itself and several sets of gradients, in fp32


def prepare(job: CellJob) -> Prepared:
    return prepare_workload(set_up(job))


def tune_again(job: CellJob) -> None:
    """Repeat the choice of kernels that a cell made beside busy neighbours. All its trials inherit that choice.

    Cells load their compiled code side by side, and each takes its turn from its first choice on.
    """
    workload = set_up(job)
    workload.use(accepted_backend(workload))
    for choice in _inductors_choices():
        choice.unlink()
    let_inductor_take(turn := tuning_lock(workload.data_cache.parent), for_good=True)
    if workload.backend.tunes_itself:
        turn.acquire()
        workload.backend.forget_tuning()
    for batch in _first_batches(workload):
        _step(workload, batch)
    synchronize(workload.device)


def _inductors_choices() -> list[Path]:
    """Inductor times several configurations of most kernels, and keeps the fastest in these files."""
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return list(Path(cache).rglob("*.best_config")) if cache else []


def _first_batches(workload: SteppableWorkload) -> list[Batch]:
    config = workload.config
    batches, changing = workload.batches(config.train.seed), config.data.batching != "fixed" or config.data.own
    return [batches[index] for index in range(_STEPS_OF_CHANGING_SHAPES if changing else _STEPS_OF_ONE_SHAPE)]


def prepare_workload(workload: SteppableWorkload) -> Prepared:
    config = workload.config
    backend = accepted_backend(workload)
    workload.use(backend)
    steps = _first_batches(workload)
    batch = max(steps, key=lambda step: (len(step.lengths.documents), step.lengths.tokens < step.lengths.slots))
    calls = workload.calls(batch)
    # A second batch shows a backend that keeps the first one's documents, or cuts long ones.
    longest = max(steps, key=lambda step: (step.lengths != batch.lengths, max(step.lengths.documents, default=0)))
    other_calls = [call for call in workload.calls(longest) if call not in calls]
    model = workload if isinstance(workload, ModelWorkload) else None
    slips = slips_of(workload, [batch] if longest is batch else [batch, longest])
    different_function = _why_another_function(model, slips) if model else None
    if model and config.trains:
        nudge_zeros(model)
    compile_record, copies = None, []
    if config.compile.enabled:
        with size_limits_as_refusals(backend, calls):
            compile_record = _compile(workload, calls, steps)
        needed, candidate = _step_to_check(workload, batch)
        _release_graphs()
    checker = CallCheck(workload, config.compile)
    with size_limits_as_refusals(backend, calls):
        operator_share = checker.check(calls)
    fragile = checker.fragilities(calls)
    checker.check(other_calls, sharp=False)
    if config.compile.enabled:
        _release_graphs()
    else:
        copies = layout_copies(backend, calls)
    with _with_room_for_the_reference(workload):
        if not config.compile.enabled:
            needed, candidate = _step_to_check(workload, batch)
        model_share, leak, untested = None, None, []
        if model and not different_function:  # the reference computes what the backends do
            model_share = _check_the_model(model, batch, candidate, slips)
        try:
            leak = leak_between_documents(model, batch) if model else None
        except UntestedError as error:
            untested = [untested_note(str(error))]
    workload.use(backend)
    notes = workload.notes() + data_notes(config.data, workload.data_cache) + idle_keys_of(backend, calls) + untested
    if config.devices > 1 and config.compile.enabled:
        notes.append("Compile seconds and graph breaks are those of one device. DDP splits the graph by its buckets.")
    return Prepared(
        check=Check(
            operator=operator_share,
            model=model_share,
            fragile=fragile,
            document_leak=leak,
            suspect_calls=slips.found(),
            different_function=different_function,
        ),
        compile=compile_record,
        copies=copies,
        remarks=remarks_on(backend, calls),
        notes=notes,
        batch=workload.batch_in_words(),
        footprint=needed,
        tuned=backend.tunes_itself or bool(_inductors_choices()),
        not_swapped=[each.event for each in workload.unswapped()],
        left_out=workload.unmeasured_part(),
        rivals=rivals_for(workload.problems()),
        causes=causes_of(backend, calls) if calls else causes_of_own_calls(workload.calls_as_written()),
        generated_code=torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"] > 0,
    )


def _why_another_function(workload: ModelWorkload, slips: Slips) -> str | None:
    """Say why an `as_is` row does not compute what the backends do."""
    mode, ignored = workload.config.compile.mode, None
    if isinstance(workload.backend, AsIs) and mode in ("eager", "aot_eager"):
        ignored = ignored_lists(slips.lines_that_ignore_block_lists(compiles_kernels=mode == "eager"))
    return workload.why_another_function() or ignored


def _check_the_model(model: ModelWorkload, batch: Batch, candidate: Candidate | None, slips: Slips) -> float | None:
    if not candidate:
        return check_forward(model, model.cut(batch))
    if not slips.keeps_dropout_on:
        return check_model(model, candidate)
    # No reference can repeat its draws, so each call is compared by itself, without them.
    if isinstance(model.backend, AsIs):
        return None
    return check_live_calls(model, model.backend, lambda: gradients(model, [(model.cut(batch), 1.0)]))


@contextmanager
def _with_room_for_the_reference(workload: SteppableWorkload) -> Iterator[None]:
    """Cells are prepared side by side, but only as many hold the reference on the GPU as it surely has room for."""
    if workload.device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    needed = _REFERENCE_ACTIVATIONS + _REFERENCE_BYTES_A_WEIGHT * sum(p.numel() for p in workload.weights())
    lanes = max(1, torch.cuda.get_device_properties(workload.device).total_memory // needed)
    for lane in cycle(range(lanes)):
        with suppress(Timeout), FileLock(workload.data_cache.with_name(f"reference-{lane}.lock"), timeout=0.05):
            yield
            torch.cuda.empty_cache()
            return


def _step_to_check(workload: SteppableWorkload, batch: Batch) -> tuple[Footprint, Candidate | None]:
    """Make a step. Return the memory that a trial will need, and the gradients if the cell trains."""
    config = workload.config
    forget_peak(workload.device)
    if not (isinstance(workload, ModelWorkload) and config.trains):
        _step(workload, batch)
        return projected_footprint(workload, 1), None
    # A compiled cell is checked at full size where the reference can follow in pieces: that is the graph that is timed.
    checked = batch if config.compile.enabled and workload.pieces(batch) is not None else workload.cut(batch)
    candidate = candidate_of(workload, checked)
    return projected_footprint(workload, batch.lengths.slots / checked.lengths.slots), candidate


def _step(workload: SteppableWorkload, batch: Batch) -> None:
    if isinstance(workload, ModelWorkload) and workload.config.trains:
        gradients(workload, [(batch, 1.0)], goes_on=True)
    else:
        workload.step(batch)


def _compile(workload: SteppableWorkload, calls: list[Call], steps: list[Batch]) -> Compile:
    try:
        with CompileLog() as log:
            for batch in steps:
                _step(workload, batch)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        # The compiler is not to blame for a backend that is just as wrong, or raises, without it.
        CallCheck(workload, CompileSettings()).check(calls)
        raise
    return log.summary()


def _release_graphs() -> None:
    torch.compiler.reset()
    torch.cuda.empty_cache()
