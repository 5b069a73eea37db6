"""Gets a cell ready for its trials: refusal, the cold compile, and both parts of the check."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from attnbench.attention.backend import Backend
from attnbench.attention.check import check_operator
from attnbench.attention.check.case import Operator
from attnbench.attention.layout.order import Gathered
from attnbench.attention.problem import Call, Problem
from attnbench.attention.registry import is_taken_by_a_plugin, known_backends
from attnbench.config.schema import CompileSettings
from attnbench.data.batch import Batch
from attnbench.loop.compile import compiled
from attnbench.loop.compile_log import CompileLog
from attnbench.loop.random_state import random_state
from attnbench.profiling.hazards import layout_copies
from attnbench.profiling.trace import synchronize
from attnbench.results.record import Check, Compile, Footprint, Remark
from attnbench.timing.memory import forget_peak, projected_footprint
from attnbench.verify.model_check import check_forward, check_model, gradients
from attnbench.workers.messages import CellJob, Prepared
from attnbench.workloads.build import accepted_backend, set_up
from attnbench.workloads.built import BuiltWorkload
from attnbench.workloads.model import ModelWorkload

# A CUDA graph is first replayed in the third step. Changing lengths need more to show their recompiles.
_STEPS_OF_ONE_SHAPE = 3
_STEPS_OF_CHANGING_SHAPES = 10
_REFERENCE_ACTIVATIONS = 24 << 30
_REFERENCE_BYTES_A_WEIGHT = 32  # itself and several sets of gradients, in fp32


def prepare(job: CellJob, connection: Connection) -> Prepared:
    return prepare_workload(set_up(job))


def tune_again(job: CellJob, connection: Connection) -> None:
    """Repeat the choice of kernels that a cell made beside busy neighbours. All its trials inherit that choice.

    Cells load their compiled code side by side, and each takes its turn from its first choice on.
    """
    workload = set_up(job)
    workload.use(accepted_backend(workload))
    for choice in _inductors_choices():
        choice.unlink()
    turn = FileLock(workload.data_cache.with_name("tuning.lock"))
    choose: Any = CachingAutotuner.autotune_to_one_config

    def choose_in_turn(*arguments: Any, **named: Any) -> None:
        turn.acquire()  # until this process ends
        choose(*arguments, **named)

    CachingAutotuner.autotune_to_one_config = choose_in_turn  # type: ignore[method-assign]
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


def _first_batches(workload: BuiltWorkload) -> list[Batch]:
    config = workload.config
    batches, changing = workload.batches(config.train.seed), config.data.batching != "fixed" or config.data.own
    return [batches[index] for index in range(_STEPS_OF_CHANGING_SHAPES if changing else _STEPS_OF_ONE_SHAPE)]


def prepare_workload(workload: BuiltWorkload) -> Prepared:
    config = workload.config
    backend = accepted_backend(workload)
    workload.use(backend)
    steps = _first_batches(workload)
    batch = max(steps, key=lambda step: (len(step.lengths.documents), step.lengths.tokens < step.lengths.slots))
    calls = workload.calls(batch)
    compile_record, copies = None, []
    if config.compile.enabled:
        compile_record = _compile(workload, backend, calls, steps)
        checked, needed, candidate = _step_to_check(workload, batch)
        _release_graphs(workload)
    operator_share = _check_calls(workload, backend, calls, config.compile)
    if config.compile.enabled:
        _release_graphs(workload)
    else:
        copies = layout_copies(backend, calls)
    with _with_room_for_the_reference(workload):
        if not config.compile.enabled:
            checked, needed, candidate = _step_to_check(workload, batch)
        if not isinstance(workload, ModelWorkload):
            model_share = None
        elif candidate is None:
            model_share = check_forward(workload, backend, workload.cut(batch))
        else:
            model_share = check_model(workload, checked, candidate)
    notes = workload.notes()
    if is_taken_by_a_plugin(config.attention):
        notes.append(f"{config.attention} is a plugin's backend here, and not what attnbench means by that name.")
    return Prepared(
        check=Check(operator=operator_share, model=model_share),
        compile=compile_record,
        copies=copies,
        remarks=_remarks(backend, calls[0]),
        notes=notes,
        batch=workload.batch_in_words(),
        footprint=needed,
        tuned=backend.tunes_itself or bool(_inductors_choices()),
        rivals=_rivals(workload.problems()),
    )


def _rivals(problems: list[Problem]) -> dict[str, list[str]]:
    """The backends that often win and whose limits let them run this here, each with its kernel families."""
    return {
        backend.name: [kernels.family for kernels in backend.kernels or ()]
        for backend in known_backends()
        if backend.often_fastest
        and not any(backend.limits.refuse_anywhere(x) or backend.limits.refuse_here(x) for x in problems)
    }


@contextmanager
def _with_room_for_the_reference(workload: BuiltWorkload) -> Iterator[None]:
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


def _step_to_check(workload: BuiltWorkload, batch: Batch) -> tuple[Batch, Footprint, dict[str, Tensor] | None]:
    """Make a step. Return the batch that ran, the memory that a trial will need, and any gradients."""
    config = workload.config
    forget_peak(workload.device)
    if not (isinstance(workload, ModelWorkload) and config.trains):
        _step(workload, batch)
        return batch, projected_footprint(workload, 1), None
    # A compiled cell is checked at full size where the reference can follow in pieces: that is the graph that is timed.
    checked = batch if config.compile.enabled and workload.pieces(batch) is not None else workload.cut(batch)
    found = _gradients_without_dropout(workload, checked)
    return checked, projected_footprint(workload, batch.lengths.slots / checked.lengths.slots), found


def _step(workload: BuiltWorkload, batch: Batch) -> None:
    if isinstance(workload, ModelWorkload) and workload.config.trains:
        gradients(workload, [(batch, 1.0)])
    else:
        workload.step(batch)


def _remarks(backend: Backend, call: Call) -> list[Remark]:
    remarks: list[Remark] = []
    gathers = isinstance(backend.order(call.problem, call.lengths), Gathered)
    if call.problem.batching == "padded" and gathers and call.shares_plan:
        remarks.append("unpadded")
    if backend.computes_in_fp32 and call.problem.half:
        remarks.append("in fp32")
    return remarks


def _compile(workload: BuiltWorkload, backend: Backend, calls: list[Call], steps: list[Batch]) -> Compile:
    try:
        with CompileLog() as log:
            for batch in steps:
                _step(workload, batch)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        # The compiler is not to blame for a backend that is just as wrong, or raises, without it.
        _check_calls(workload, backend, calls, CompileSettings())
        raise
    return log.summary()


def _release_graphs(workload: BuiltWorkload) -> None:
    torch.compiler.reset()
    if workload.device.type == "cuda":
        torch.cuda.empty_cache()


def _gradients_without_dropout(workload: ModelWorkload, batch: Batch) -> dict[str, Tensor]:
    # eval() only where random numbers are drawn, since it is another graph than the one that is timed.
    workload.rehearse(batch)
    before = random_state(workload.device)
    found = gradients(workload, [(batch, 1.0)])
    if all(map(torch.equal, before, random_state(workload.device))):
        return found
    workload.module.eval()
    workload.rehearse(batch)
    return gradients(workload, [(batch, 1.0)])


def _check_calls(workload: BuiltWorkload, backend: Backend, calls: list[Call], settings: CompileSettings) -> float:
    def wrap(operator: Operator) -> Operator:
        function = compiled(operator, settings)

        def wrapped(*arguments: Any, **operands: Any) -> Tensor:
            if settings.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            with workload.precision.autocast(workload.device):
                return function(*arguments, **operands)

        return wrapped

    shares = []
    for call in calls:
        # The second pass meets CUDA graphs that are replayed, no longer recorded.
        for seed in range(2 if settings.cuda_graphs else 1):
            shares.append(
                check_operator(
                    backend, call.problem, call.lengths, strides=call.strides, wrap=wrap, seed=seed, packed=call.packed
                )
            )
        if len(calls) > 1:
            torch.compiler.reset()  # or many calls would reach the recompile limit
    return max(shares)
