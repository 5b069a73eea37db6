"""The check of a script's cell, on the calls and the real activations that its first start recorded."""

import os
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnbench import numbers
from attnbench.attention.backend import Backend, Plan, UnavailableError
from attnbench.attention.catalog import AS_IS, BEST
from attnbench.attention.check.case import WrongError, circumstances
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.check.tolerance import OUTPUT_FACTOR, epsilon, row_error, times
from attnbench.attention.intercept.router import Router
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Call
from attnbench.attention.registry import get_backend
from attnbench.config.schema import CompileSettings
from attnbench.loop.compile import without_cuda_graphs
from attnbench.loop.tuning import let_inductor_take, tuning_lock
from attnbench.processes.messages import AttentionAlone, CandidateJob, CellJob, Prepared
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.hazards import layout_copies
from attnbench.profiling.trace import load_the_profiler
from attnbench.results.record import Check
from attnbench.script.recording import CallKind, RecordedScript, Recording, Sample
from attnbench.timing.kinds import time_kinds
from attnbench.verify.block_lists import as_read_uncompiled
from attnbench.verify.calls import CallCheck, idle_keys_of, remarks_on, rivals_for
from attnbench.verify.causes import causes_of, causes_of_own_calls, size_limits_as_refusals, slow_paths_of
from attnbench.verify.live_calls import Compared, sees_a_key
from attnbench.workloads.base import AsIs
from attnbench.workloads.written_out_edit import NO_DROPOUT_IN_EVALUATION

_NO_BACKWARD = "The script does not call `backward`, so the profile counts its backward pass as `forward`."


def try_loading(job: CellJob) -> None:
    """All that can be said against a backend before the script has run."""
    if job.config.attention not in (AS_IS, BEST):
        get_backend(job.config.attention).load()


def recorded_script(job: CellJob) -> RecordedScript:
    """Set this process up as the script's was."""
    assert job.recording
    device, recording = torch.device(job.workplace.device), Recording.load(job.recording)
    assert job.workplace.cache
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job.workplace.cache / job.id)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    sys.path += [folder for folder in recording.library_folders if folder not in sys.path]
    script = RecordedScript(job.config, recording, job.recording, device)
    uses_tf32 = recording.habits.tf32 != ("tf32" in script.changes.by_name)
    torch.set_float32_matmul_precision("high" if uses_tf32 else "highest")
    return script


def time_alone(job: CellJob) -> AttentionAlone | None:
    """Time the recorded calls under this cell's backend. That has not been checked yet, so no row shows this time."""
    script = recorded_script(job)
    calls = script.attention_calls()  # it may refuse them
    if script.recording.has_merged_kinds:
        return None
    assert job.workplace.cache
    let_inductor_take(lock := tuning_lock(job.workplace.cache), for_good=False)
    timer = AttentionTimer(script)
    load_the_profiler(script.device)
    with lock:  # the backends compile side by side, and are timed in turn
        alone = timer.alone()
    return alone and replace(alone, slow_paths=tuple(slow_paths_of(script.backend, calls)))


def time_a_scripts_kinds(job: CandidateJob) -> dict[str, float | None]:
    return time_kinds(job, recorded_script)


def prepare(job: CellJob) -> Prepared:
    script = recorded_script(job)
    recording = script.recording
    backend, calls = script.backend, script.attention_calls()
    # The comparison with `as_is` checks what a row compiles, on the whole model. But it leaves dropout out.
    is_compiled = recording.compiles or any(call.problem.pattern.dropout for call in calls)
    checker = CallCheck(script, without_cuda_graphs(script.config.compile) if is_compiled else CompileSettings())
    with size_limits_as_refusals(backend, calls):
        operator_share = checker.check(calls)
    fragile = checker.fragilities(calls)
    shares = [share for kind in recording.kinds for share in _on_real_activations(script, kind)]
    described = [call for kind in recording.kinds for call in _calls_as_written(script, kind)]
    slips = recording.slips
    return Prepared(
        check=Check(
            operator=operator_share,
            model=max(shares, default=None),
            fragile=fragile,
            document_leak=slips.document_leak,
            suspect_calls=slips.suspect_calls,
            different_function=slips.different_function if isinstance(backend, AsIs) else None,
        ),
        compile=None,
        copies=[] if script.config.compile.enabled else layout_copies(backend, calls),
        remarks=remarks_on(backend, calls),
        notes=[*idle_keys_of(backend, calls), *slips.notes, *([] if recording.backward_passes else [_NO_BACKWARD])],
        batch=_in_words(recording, described),
        footprint=None,
        tuned=False,
        causes=causes_of(backend, calls) if calls else causes_of_own_calls(described),
        rivals=rivals_for([call.problem for call in calls]),
        not_swapped=[each.event for each in recording.unswapped],
        call_to_write=_call_to_write(backend, calls) if calls else None,
    )


def _call_to_write(backend: Backend, calls: list[Call]) -> str:
    """The backend's line ends in a comment, which goes on to say what the line does not cover."""
    problem = max(calls, key=lambda call: call.count).problem
    line = backend.call_to_write(problem)
    remarks = [NO_DROPOUT_IN_EVALUATION] if problem.pattern.dropout else []
    if any(backend.call_to_write(call.problem) != line for call in calls):
        remarks.append("this is the script's most frequent call, and its others need other arguments")
    return "; ".join([line, *remarks])


def _on_real_activations(script: RecordedScript, kind: CallKind) -> list[float]:
    with circumstances(f"on the script's own activations at {kind.where}"):
        if isinstance(script.backend, AsIs):
            return [] if script.changes.lowers_precision else _against_the_real_result(script, kind)
        compared = Compared(script.backend)
        for sample in script.samples(kind):
            output = sample.through(Router(compared, compiled=script.config.compile.enabled))
            sample.differentiate(output, torch.randn_like(output))
        return [compared.largest_share()]


class _SeeingOracle(Oracle):
    """Gives zeros for a query that sees no key, however the mask hides them."""

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        output, seeing = super().call(q, k, v, plan), sees_a_key(plan)
        return output if seeing is None else output * seeing


class _WithinTheBounds(Router):
    """Gives zeros for the tokens outside a call's cu_seqlens, where the kernels write nothing."""

    def attend_between(
        self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, cu_seqlens: Tensor, *others: Any, **operands: Any
    ) -> Tensor:
        place = torch.arange(q.shape[1], device=q.device)[:, None, None]
        output = super().attend_between(q, k, v, pattern, cu_seqlens, *others, **operands)
        return output.where((cu_seqlens[0] <= place) & (place < cu_seqlens[-1]), 0)


def _against_the_real_result(script: RecordedScript, kind: CallKind) -> list[float]:
    """The other rows are compared with the oracle. This shows that it computes what the script's own call does."""
    calls, shares = _calls_as_written(script, kind), []
    if not calls or any(call.problem.pattern.dropout for call in calls):
        return []
    for sample in map(_as_it_was_computed, script.samples(kind)):
        with torch.no_grad():
            routers = [_WithinTheBounds(_SeeingOracle(dtype)) for dtype in (torch.float64, None)]
            truth, plain = (sample.through(router).double() for router in routers)
        # Kernels differ in what a query gives that sees no key, and nothing reads it.
        result = sample.output.detach().where(truth.any(-1, keepdim=True), 0)
        share = row_error(result, truth) / (OUTPUT_FACTOR * row_error(plain, truth) + 2 * epsilon(result.dtype))
        if not share <= 1:
            raise WrongError(f"its own call is off by {times(share)} the tolerance" if share > 1 else "it gives NaN")
        shares.append(share)
    return shares


def _as_it_was_computed(sample: Sample) -> Sample:
    """On CPU, the first start does not compile flex_attention, so the result owes nothing to a BlockMask's lists."""

    def as_read(x: Any) -> Any:
        if not isinstance(x, BlockMask) or sample.output.is_cuda:
            return x
        rows, heads, queries, _ = sample.output.shape
        return as_read_uncompiled(x, (rows, heads, queries, x.seq_lengths[1]))

    named = {name: as_read(x) for name, x in sample.named.items()}
    return replace(sample, arguments=tuple(map(as_read, sample.arguments)), named=named)


def _calls_as_written(script: RecordedScript, kind: CallKind) -> list[Call]:
    """No calls for one that no backend can be given. The script can still make it itself."""
    try:
        return script.calls_of(kind, Router(AsIs()))
    except UnavailableError:
        return []


def _in_words(recording: Recording, calls: list[Call]) -> str:
    words = [f"{numbers.counted(sum(kind.count for kind in recording.kinds), 'attention call')} a step"]
    if len({(len(call.lengths.rows), call.lengths.width) for call in calls}) == 1 and not recording.heads_come_first:
        words[0] += f" on {len(calls[0].lengths.rows)} × {calls[0].lengths.width} tokens"
    words += dict.fromkeys(str(call.problem.dtype).removeprefix("torch.") for call in calls)
    words += ["compiled" if recording.compiles else "eager"]
    return ", ".join([*words, *([f"{recording.ranks} ranks"] if recording.ranks > 1 else [])])
