"""Once all of a start's windows have closed: prove what each row ran, check its backend again, and profile it."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from statistics import median

from attnbench.attention.backend import UnavailableError
from attnbench.attention.check.case import circumstances
from attnbench.attention.intercept.dispatch import traced_graphs
from attnbench.changes.adam import ADAM, UNREACHED_ADAM
from attnbench.changes.model import MODEL, UNREACHED_MODEL
from attnbench.config import roles
from attnbench.config.schema import CompileSettings
from attnbench.loop.compile import many_graphs
from attnbench.processes.messages import Profiled
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.breakdown import add_breakdown
from attnbench.profiling.kernels import families
from attnbench.profiling.profile import profile_steps
from attnbench.profiling.trace import Trace, traced
from attnbench.script.row import ScriptRow
from attnbench.script.timed_steps import Step
from attnbench.verify.apart import apart_from_the_script
from attnbench.verify.calls import CallCheck

_LEFT = "the script has gone on to another model, and a ranking changes only its first. Let that one train for longer"


def verify_and_profile(
    row: ScriptRow, steps: list[Step], folder: Path, *, profile: bool
) -> Generator[None, None, tuple[Profiled | None, Trace]]:
    """`steps` are those that count for the row. A Chrome trace goes into `folder`."""
    profiled, calls_before, model_calls, updates = None, row.eager_calls, MODEL.calls, ADAM.calls
    if profile:
        file = folder / row.turn.trace.name if row.turn.trace and not row.ranks.index else None
        profiled, trace = yield from profile_steps(row, None, file)
        profiled.profile.loader = row.loader
        profiled = profiled if row.made_usual_steps(1) else None
    else:
        trace = yield from traced(row.device, 1)
    if profiled and roles.is_unchanged(row.turn.config):
        yield from add_breakdown(profiled.profile, row, median(step.ms for step in steps), row.turn.measure)
    _require_proof(row, trace, row.eager_calls - calls_before)
    _require_that_changes_were_reached(row, MODEL.calls - model_calls, ADAM.calls - updates)
    apart_from_the_script(row.device, lambda: _check_again(row))
    if profiled and (difference := row.how_the_steps_differ(steps)):
        profiled = replace(profiled, note=difference)
    elif profiled:
        phases_ms = profiled.profile.phases_ms
        times = apart_from_the_script(row.device, lambda: AttentionTimer(row).measure_within(phases_ms))
        profiled = replace(profiled, profile=profiled.profile.model_copy(update=times))
    row.ranks.gather(None)  # no rank's check has failed
    return profiled, trace


def _require_proof(row: ScriptRow, trace: Trace, eager_calls: int) -> None:
    """Switching compiled code can fail without a sign, and then every row would time the first one's graph."""
    prefix = "Torch-Compiled Region: "
    ran = {name.removeprefix(prefix) for name in trace.operators if name.startswith(prefix)}
    labels = {graph.label for graph in traced_graphs if graph.compile_id in ran}
    if labels - {row.label}:
        raise RuntimeError("the script ran a graph that was compiled for another backend")
    if row.recording.compiles and not row.config.compile.enabled and ran:
        raise RuntimeError("the script ran compiled code although that was switched off")
    is_expected = row.router or (
        row.recording.kinds and not row.recording.places and not row.changes.compiles_the_model
    )
    if is_expected and not labels and not eager_calls:
        raise RuntimeError("no attention call reached this backend, as where a script replays its own CUDA graph")
    own = {family.pattern for family in row.backend.kernels or () if not family.fallback}
    found = {family.pattern: family.family for family in families(trace.kernels) if not family.fallback}
    if own and found and not own & found.keys() and not row.recording.unswapped:
        raise RuntimeError(f"{' and '.join(sorted(found.values()))} kernels ran, and none of this backend's")


def _require_that_changes_were_reached(row: ScriptRow, model_calls: int, updates: int) -> None:
    if row.changes.wraps_the_model and not model_calls:
        raise UnavailableError("unsupported", UNREACHED_MODEL if row.recording.habits.compiles_its_model else _LEFT)
    if "optimizer" in row.changes.by_name and not updates:
        raise UnavailableError("unsupported", UNREACHED_ADAM)


def _check_again(row: ScriptRow) -> None:
    if row.router:
        calls = row.router.calls_planned()
        with circumstances("on a batch that it has just trained on"), many_graphs():
            CallCheck(row, CompileSettings()).check(calls, sharp=row.turn.profile)
