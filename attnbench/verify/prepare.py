"""Gets a cell ready for its trials: refusal, the cold compile, and both parts of the check."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from attnbench.attention.backend import Backend
from attnbench.attention.check import check_operator
from attnbench.attention.check.case import Operator
from attnbench.attention.layout.order import Gathered
from attnbench.config.schema import CompileSettings
from attnbench.data.batch import Batch
from attnbench.fit.checkpoint import random_state
from attnbench.loop.compile import compiled
from attnbench.loop.compile_log import CompileLog
from attnbench.loop.trainer import Feed, PlainLoop
from attnbench.profiling.hazards import layout_copies
from attnbench.results.record import Check, Compile, Footprint, Remark
from attnbench.timing.memory import forget_peak, projected_footprint
from attnbench.verify.model_check import check_forward, check_model, gradients
from attnbench.workers.messages import Prepared
from attnbench.workloads.build import accepted_backend
from attnbench.workloads.model import Site, Subject

# A CUDA graph is first replayed in the third step. Changing lengths need more to show their recompiles.
_STEPS_OF_ONE_SHAPE = 3
_STEPS_OF_CHANGING_SHAPES = 10
_REFERENCE_ACTIVATIONS = 24 << 30
_REFERENCE_BYTES_A_WEIGHT = 32  # itself and several sets of gradients, in fp32


def prepare(subject: Subject) -> Prepared:
    config = subject.config
    backend = accepted_backend(subject)
    subject.use(backend)
    batches = subject.batches(config.train.seed)
    changing = config.data.batching != "fixed" or config.data.own
    steps = [batches[index] for index in range(_STEPS_OF_CHANGING_SHAPES if changing else _STEPS_OF_ONE_SHAPE)]
    batch = max(steps, key=lambda step: (len(step.lengths.documents), step.lengths.tokens < step.lengths.slots))
    sites = subject.sites(batch)
    compile_record, copies = None, []
    if config.compile.enabled:
        compile_record = _compile(subject, backend, sites, steps)
        checked, needed, candidate = _trial_run(subject, batch)
        _release_graphs(subject)
    operator_share = _check_sites(subject, backend, sites, config.compile)
    if config.compile.enabled:
        _release_graphs(subject)
    else:
        copies = layout_copies(backend, sites)
    with _with_room_for_the_reference(subject):
        if not config.compile.enabled:
            checked, needed, candidate = _trial_run(subject, batch)
        if config.op:
            model_share = None
        elif candidate is None:
            model_share = check_forward(subject, backend, subject.cut(batch))
        else:
            model_share = check_model(subject, checked, candidate)
    check, remarks = Check(operator=operator_share, model=model_share), _remarks(backend, sites[0])
    return Prepared(check, compile_record, copies, remarks, subject.notes(), subject.batch_in_words(), needed)


@contextmanager
def _with_room_for_the_reference(subject: Subject) -> Iterator[None]:
    """Cells are prepared side by side, but only as many hold the reference on the GPU as it surely has room for."""
    if subject.device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    needed = _REFERENCE_ACTIVATIONS + _REFERENCE_BYTES_A_WEIGHT * sum(p.numel() for p in subject.module.parameters())
    lanes = max(1, torch.cuda.get_device_properties(subject.device).total_memory // needed)
    for lane in cycle(range(lanes)):
        with suppress(Timeout), FileLock(subject.data_cache.with_name(f"reference-{lane}.lock"), timeout=0.05):
            yield
            torch.cuda.empty_cache()
            return


def _trial_run(subject: Subject, batch: Batch) -> tuple[Batch, Footprint, dict[str, Tensor] | None]:
    """The batch that ran, the memory that a trial will need, and the gradients if the cell trains."""
    config = subject.config
    forget_peak(subject.device)
    if not config.trains:
        _step(subject, batch)
        return batch, projected_footprint(subject, 1), None
    # A compiled cell is checked at full size where the reference can follow in pieces: that is the graph that is timed.
    checked = batch if config.compile.enabled and subject.pieces(batch) is not None else subject.cut(batch)
    found = _gradients_without_dropout(subject, checked)
    return checked, projected_footprint(subject, batch.lengths.slots / checked.lengths.slots), found


def _step(subject: Subject, batch: Batch) -> None:
    if subject.config.trains:
        gradients(subject, [(batch, 1.0)])
    else:
        PlainLoop(subject, Feed(subject.batches(0))).step(batch)


def _remarks(backend: Backend, site: Site) -> list[Remark]:
    remarks: list[Remark] = []
    gathers = isinstance(backend.order(site.problem, site.lengths), Gathered)
    if site.problem.batching == "padded" and gathers and not site.plans_each_call:
        remarks.append("unpadded")
    if backend.computes_in_fp32 and site.problem.half:
        remarks.append("in fp32")
    return remarks


def _compile(subject: Subject, backend: Backend, sites: list[Site], steps: list[Batch]) -> Compile:
    try:
        with CompileLog() as log:
            for batch in steps:
                _step(subject, batch)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        # The compiler is not to blame for a backend that is just as wrong, or raises, without it.
        _check_sites(subject, backend, sites, CompileSettings())
        raise
    return log.summary()


def _release_graphs(subject: Subject) -> None:
    torch.compiler.reset()
    if subject.device.type == "cuda":
        torch.cuda.empty_cache()


def _gradients_without_dropout(subject: Subject, batch: Batch) -> dict[str, Tensor]:
    # eval() only where random numbers are drawn, since it is another graph than the one that is timed.
    subject.rehearse(batch)
    before = random_state(subject.device)
    found = gradients(subject, [(batch, 1.0)])
    if all(map(torch.equal, before, random_state(subject.device))):
        return found
    subject.module.eval()
    subject.rehearse(batch)
    return gradients(subject, [(batch, 1.0)])


def _check_sites(subject: Subject, backend: Backend, sites: list[Site], settings: CompileSettings) -> float:
    def wrap(operator: Operator) -> Operator:
        function = compiled(operator, settings)

        def call(*arguments: Any) -> Tensor:
            if settings.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            with subject.precision.autocast(subject.device):
                return function(*arguments)

        return call

    shares = []
    for site in sites:
        # The second pass meets CUDA graphs that are replayed, no longer recorded.
        for seed in range(2 if settings.cuda_graphs else 1):
            shares.append(
                check_operator(backend, site.problem, site.lengths, strides=site.strides, wrap=wrap, seed=seed)
            )
        if len(sites) > 1:
            torch.compiler.reset()  # or many sites would reach the recompile limit
    return max(shares)
