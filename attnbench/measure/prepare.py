"""Gets a cell ready for its trials: refusal, the cold compile, and both parts of the check."""

from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend
from attnbench.attention.check import check_operator
from attnbench.attention.check.bench import Operator
from attnbench.attention.order import Gathered
from attnbench.config.schema import CompileSettings
from attnbench.data.batch import Batch
from attnbench.measure.cell import accepted_backend
from attnbench.measure.compile_log import CompileLog
from attnbench.measure.jobs import Prepared
from attnbench.measure.memory import forget_peak, projected_footprint
from attnbench.measure.model_check import check_model, gradients
from attnbench.results.record import Check, Compile, Remark
from attnbench.training.compiling import compiled
from attnbench.training.subject import Site, Subject

_CHECKED_ROWS = 2
# A CUDA graph is first replayed in the third step. Changing lengths need more to show their recompiles.
_STEPS = {"fixed": 3, "padded": 8, "packed": 8}


def prepare(subject: Subject) -> Prepared:
    config = subject.config
    backend = accepted_backend(subject)
    subject.use(backend)
    batches = subject.batches(config.train.seed)
    steps = [batches[index] for index in range(_STEPS[config.data.batching])]
    batch = max(steps, key=lambda step: len(step.lengths.documents))
    sites = subject.sites(batch)
    compile_record = None
    if config.compile.enabled:
        compile_record = _compile(subject, backend, sites, steps)
    else:
        operator_share = _check_sites(subject, backend, sites, config.compile)

    # A compiled cell is checked at full size where the reference can follow in pieces: that is the graph that is timed.
    whole = config.compile.enabled and subject.pieces(batch) is not None
    checked = batch if whole else batch.take(slice(_CHECKED_ROWS))
    forget_peak(subject.device)
    candidate = _gradients_without_dropout(subject, checked)
    needed = projected_footprint(subject.module, subject.device, batch.lengths.slots / checked.lengths.slots)
    if config.compile.enabled:
        _release_graphs(subject)
        operator_share = _check_sites(subject, backend, sites, config.compile)
        _release_graphs(subject)
    check = Check(operator=operator_share, model=check_model(subject, checked, candidate))
    return Prepared(check, compile_record, _remarks(backend, sites[0]), subject.notes(), needed)


def _remarks(backend: Backend, site: Site) -> list[Remark]:
    remarks: list[Remark] = []
    if site.problem.batching == "padded" and isinstance(backend.order(site.problem, site.lengths), Gathered):
        remarks.append("unpadded")
    if backend.computes_in_fp32 and site.problem.half:
        remarks.append("in fp32")
    return remarks


def _compile(subject: Subject, backend: Backend, sites: list[Site], steps: list[Batch]) -> Compile:
    log = CompileLog()
    try:
        for batch in steps:
            gradients(subject, [(batch, 1.0)])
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
    def random_state() -> Tensor:
        return torch.cuda.get_rng_state() if subject.device.type == "cuda" else torch.get_rng_state()

    # eval() only where random numbers are drawn, since it is another graph than the one that is timed.
    before = random_state()
    found = gradients(subject, [(batch, 1.0)])
    if torch.equal(before, random_state()):
        return found
    subject.module.eval()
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

    # The second pass meets CUDA graphs that are replayed, no longer recorded.
    return max(
        check_operator(backend, site.problem, site.lengths, strides=site.strides, wrap=wrap, seed=seed)
        for site in sites
        for seed in range(2 if settings.cuda_graphs else 1)
    )
