"""What stands out about a cell: the measured evidence, and what to do. The most telling kinds come first."""

from collections.abc import Callable, Iterator
from statistics import fmean, median

from attnbench.attention.catalog import AS_IS, BUILT_IN
from attnbench.numbers import counted, listed, roughly, significant
from attnbench.results.gaps import gaps_to_softmax, gaps_to_the_leaders
from attnbench.results.ranking import partition
from attnbench.results.record import Cell, CodeEvent, Finding, FindingKind, Results
from attnbench.results.rest_of_the_step import FINDERS, Costed, at_most, waits_for_the_loader
from attnbench.results.shares import gpu_busy, gpu_waits, may_gain_by_cuda_graphs

_REAL_TOKENS = 0.8
_SMALL_SHARE = 0.25
_STALL = 2.0  # times the median step
_STALLED = 0.05  # of the window
_PLANNING = 0.1  # of the step
_VISIBLE = 0.4  # of the pairs; a causal mask shows half
_WITHOUT_A_CORE = 0.05  # of the window
_SHAPE_MS = 5.0
_SHAPES_FOR_GRAPHS = 8  # beyond this, torch warns too
_BACKENDS_BREAK = " on the host"  # in the reason of each break that planning or reading a mask makes
_NAMED = 3  # backends in a piece of advice


def add_findings(results: Results) -> None:
    _put_the_measured_winners_first(results.cells)
    twins, gaps = _same_kernels(results.cells), gaps_to_the_leaders(results) | gaps_to_softmax(results)
    slips = _suspect_calls(results.cells)
    for cell in results.cells:
        cell.findings = [Finding(kind=kind, message=text) for kind, find in _FINDERS.items() for text in find(cell)]
        for kind, find_with_cost in _FINDERS_OF_A_COST.items() if cell.metrics else ():
            cell.findings += [Finding(kind=kind, message=text, cost=cost) for cost, text in find_with_cost(cell)]
        if slip := slips.get(cell.id):
            cell.findings.insert(0, Finding(kind="suspect_call", message=slip))
        if cost := _shape_cost(cell, next((x for x in results.cells if x.id == cell.baseline), cell)):
            cell.findings.append(Finding(kind="shape_cost", message=cost))
        if gap := gaps.get(cell.id):
            cell.findings.append(Finding(kind="gap", message=gap))
        if twin := twins.get(cell.id):
            text = f"it runs the same {cell.kernel_family} kernels as {twin}, so any difference is the wrapper's"
            cell.findings.append(Finding(kind="same_kernel", message=text))


def _put_the_measured_winners_first(cells: list[Cell]) -> None:
    """Sort the backends that advice suggests by their speed in this run, since it names only the first few."""
    for group in partition(cells, lambda cell: (cell.group, cell.config.compile.mode)).values():
        measured = sorted((c.metrics.speed(c.unit), c.config.attention_name) for c in group if c.metrics)
        best_speeds = {name: speed for speed, name in measured}  # a backend's last entry is its fastest
        for cell in group:
            if cell.metrics and cell.causes:
                for backends in (cell.causes.fused, cell.causes.without_mask):
                    _sort_by_speed(backends, best_speeds, cell.metrics.speed(cell.unit))


def _sort_by_speed(backends: list[str], speeds: dict[str, float], if_unmeasured: float) -> None:
    backends.sort(key=lambda name: speeds.get(name, if_unmeasured), reverse=True)


def _places(events: list[CodeEvent]) -> str:
    named = list(dict.fromkeys(f"{event.where} ({event.reason})" for event in events))
    return ", ".join(named[:3]) + (f" and {len(named) - 3} more" if len(named) > 3 else "")


def _try(backends: list[str]) -> str:
    return f"Try attention={','.join(backends[:_NAMED])}"


def _attention_matters(cell: Cell) -> bool:
    share = cell.profile.attention_share if cell.profile else None
    return bool(cell.metrics) and (share is None or share >= _SMALL_SHARE)


def _planning_share(cell: Cell) -> float:
    """Planning's share of a step: the host's time if the device waits for it, or the kernels of the phase `data`."""
    host = sum(trial.planning_seconds for trial in cell.trials) / sum(trial.seconds for trial in cell.trials)
    if gpu_busy(cell) is None or not (cell.profile and cell.metrics and host):
        return host
    return max(host if gpu_waits(cell) else 0.0, cell.profile.phases_ms.get("data", 0.0) / cell.metrics.step_ms)


def _planning(cell: Cell) -> Costed:
    if cell.metrics and (share := _planning_share(cell)) > _PLANNING:
        what = "planning attention for each batch"
        remedy = "More layers would share that cost, and a backend that takes `cu_seqlens` has almost none"
        if "mask as pattern" in cell.remarks:
            what, remedy = "reading the mask tensors and planning for them", "Give all layers one tensor, or no mask"
        evidence = f"{what} takes {significant(share * cell.metrics.step_ms)} ms, {share:.0%} of the step"
        yield share, f"{evidence}. {remedy}"


def _mask_cost(cell: Cell) -> Iterator[str]:
    causes = cell.causes
    if causes and causes.visible_share is not None and causes.visible_share < _VISIBLE and _attention_matters(cell):
        advice = "Use a backend that skips them" if cell.config.attention == AS_IS else "No backend here skips them"
        if causes.without_mask:
            advice = f"{_try(causes.without_mask)} to skip them"
        elif cell.config.data.batching == "packed":
            advice += ", so use shorter rows"
        hidden = min(0.99, 1 - causes.visible_share)
        yield f"a dense mask hides {hidden:.0%} of the pairs, and the kernel computes them all. {advice}"


def _slow_path(cell: Cell) -> Iterator[str]:
    if cell.causes and cell.causes.slow_paths and _attention_matters(cell):
        advice = f"Change that, or {_try(cell.causes.fused).lower()}" if cell.causes.fused else "Change that if you can"
        yield f"{'; '.join(cell.causes.slow_paths)}. {advice}"


def _unsettled(cell: Cell) -> Iterator[str]:
    unsettled = sum(not trial.steady for trial in cell.trials)
    if cell.metrics and 2 * unsettled > len(cell.trials):
        yield (
            f"in {unsettled} of {counted(len(cell.trials), 'trial')} the step time was still changing when the warm-up "
            "ended. Raise measure.seconds"
        )


def _busy_host(cell: Cell) -> Iterator[str]:
    if not cell.metrics:
        return
    share = sum(trial.waiting_seconds for trial in cell.trials) / sum(trial.seconds for trial in cell.trials)
    if share > _WITHOUT_A_CORE:
        yield (
            f"the training thread waited for a free core {share:.0%} of the time. "
            "Stop other work on this machine, or use fewer threads and loader workers"
        )


def _fragile(cell: Cell) -> Iterator[str]:
    if cell.metrics and cell.check and cell.check.fragile:
        yield f"{'; '.join(cell.check.fragile)}. That harms few models; if it could harm yours, use another backend"


def _document_leak(cell: Cell) -> Iterator[str]:
    if cell.check and cell.check.document_leak:
        yield cell.check.document_leak


def _suspect_calls(cells: list[Cell]) -> dict[str, str]:
    """For each cell, all that its group's rows have shown. It is one text, since the terminal shows one of a kind."""
    texts: dict[str, str] = {}
    for group in partition(cells, lambda cell: cell.group).values():
        records = (record for cell in group for record in (cell.check, *cell.trials) if record)
        found = dict.fromkeys(call for record in records for call in record.suspect_calls)
        texts |= {cell.id: ". Also ".join(found) for cell in group if cell.check}
    return texts


def _ruined_weights(cell: Cell) -> Iterator[str]:
    if not cell.ruined_weights:
        return
    if cell.config.attention == AS_IS:
        yield f"{cell.ruined_weights}, with nothing swapped. The training does that by itself: look for its first NaN"
    elif cell.status == "ok":
        yield (
            f"in one start, {cell.ruined_weights} after this row's turn. By itself the row kept them finite, so the "
            "training may do that in its later steps"
        )
    else:
        yield f"{cell.ruined_weights} after its steps. If every row says so, the training does that by itself"


def _swapped_axes(cell: Cell) -> Iterator[str]:
    if cell.metrics and not cell.config.op and cell.causes and cell.causes.swapped_axes:
        heads, tokens = cell.causes.swapped_axes
        yield (
            f"a call has {heads:,} heads of {counted(tokens, 'token')}. If those two axes are swapped, every row "
            "attends over the heads, which is wrong and raises no error. SDPA and flex take "
            "[batch, heads, tokens, head_dim]; flash-attn and xformers take [batch, tokens, heads, head_dim]"
        )


def _unmeasured_part(cell: Cell) -> Iterator[str]:
    if cell.metrics and cell.left_out:
        yield (
            f"the model runs without {cell.left_out}. To time all of it, set model.task to image_text_to_text or "
            "speech_seq2seq, or build it in a function of your own file"
        )


def _not_swapped(cell: Cell) -> Iterator[str]:
    if not (cell.metrics and cell.not_swapped):
        return
    count, profile = counted(sum(event.count for event in cell.not_swapped), "attention call"), cell.profile
    share = ""
    if profile and profile.not_swapped_ms and profile.attention_ms and profile.attention_share:
        part = profile.not_swapped_ms / (profile.not_swapped_ms + profile.attention_ms)
        share = f", about {part * profile.attention_share:.0%} of the step"
    yield (
        f"the model makes {count} a forward pass{share}, at {_places(cell.not_swapped)}. "
        "No backend can take that part until it calls scaled_dot_product_attention"
    )


def _noisy(cell: Cell) -> Iterator[str]:
    if noises := [trial.noise for trial in cell.trials if trial.noise]:
        yield f"in {len(noises)} of {len(cell.trials)} trials {noises[0]}. Repeat the run on a quiet GPU"


def _fallback(cell: Cell) -> Iterator[str]:
    if cell.profile and cell.profile.fallback:
        advice = _try(cell.causes.fused) if cell.causes and cell.causes.fused else "The row's speed is that of what ran"
        if cell.causes and cell.causes.unfused_because and cell.profile.fell_back_to_math:
            advice = f"Its fused kernels are ruled out since {', and '.join(cell.causes.unfused_because)}. Change that"
        yield f"{cell.profile.fallback}. {cell.profile.fallback_hint or advice}"
    if (record := cell.compile) and record.back_to_eager:
        yield f"this row is compiled in name only: {record.back_to_eager}. Remove what it breaks or recompiles on"
    if record and record.cuda_graphs is False:
        why = record.cuda_graphs_skipped or "the compiler gave no reason"
        yield f"no CUDA graph was replayed ({why}), so this row is plain inductor. Remove that cause"


def _host_sync(cell: Cell) -> Iterator[str]:
    if cell.profile and (syncs := cell.profile.host_syncs):
        count = counted(sum(event.count for event in syncs), "host sync")
        when = "a forward pass, if this ran on a GPU" if cell.profile.launches is None else "a step"
        yield f"{count} {when}, at {_places(syncs)}. Keep such values on the host, or out of the step"


def _graphs_per_shape(cell: Cell) -> Iterator[str]:
    shapes = max((trial.shapes or 0 for trial in cell.trials), default=0)
    if cell.metrics and shapes > _SHAPES_FOR_GRAPHS and any(trial.under_cuda_graphs for trial in cell.trials):
        yield (
            f"a CUDA graph is recorded for each shape, and the batches have about {roughly(shapes)} shapes. Each graph "
            "takes time to record, and keeps its memory. Pad to a few fixed lengths, or try compile=inductor"
        )


def _graph_break(cell: Cell) -> Iterator[str]:
    if cell.compile and cell.compile.breaks:
        count = counted(cell.compile.graph_breaks, "graph break")
        remedy = "Rewrite the line, or wrap the call as a custom op"
        if all(_BACKENDS_BREAK in event.reason for event in cell.compile.breaks):
            remedy = "The line is not at fault. A backend that needs nothing from the host keeps the graph whole"
        yield f"{count}, at {_places(cell.compile.breaks)}. {remedy}"


def _recompile(cell: Cell) -> Iterator[str]:
    limit = next((trial.recompile_limit for trial in cell.trials if trial.recompile_limit), None)
    if limit and not (cell.compile and cell.compile.back_to_eager):
        yield (
            f"the function at {limit.where} met the limit of {limit.count} recompiles ({limit.reason}), and now runs "
            "uncompiled. Compile it with dynamic=True, or raise torch._dynamo.config.recompile_limit"
        )
    if cell.compile and cell.compile.failed_guards:
        count = counted(cell.compile.recompiles, "recompile")
        compiles_itself = cell.config.script and not cell.config.compile.enabled
        dynamic = "torch.compile(dynamic=True)" if compiles_itself else "compile.dynamic=true"
        are_sizes = all("size" in guard.reason for guard in cell.compile.failed_guards)
        remedy = "Pad the batches to one shape" if are_sizes else "Keep that value fixed or in a tensor"
        yield f"{count}, at {_places(cell.compile.failed_guards)}. {remedy}, or try {dynamic}"


def _launch_bound(cell: Cell) -> Costed:
    if gpu_waits(cell) and cell.profile and not waits_for_the_loader(cell) and _planning_share(cell) <= _PLANNING:
        remedy = "Use a larger batch" + (", or compile=reduce-overhead" if may_gain_by_cuda_graphs(cell) else "")
        busy, kernels = gpu_busy(cell) or 1, counted(cell.profile.launches or 0, "kernel")
        launching = f"the host takes {significant(cell.profile.launch_ms or 0)} ms to launch its {kernels}"
        if cell.profile.host_syncs:  # then `launch_ms` is mostly waiting
            launching = f"after each host sync it waits for the host to launch more of its {kernels}"
        yield 1 - busy, f"the GPU works for {busy:.0%} of the step, and {launching}. {remedy}"


def _stall(cell: Cell) -> Iterator[str]:
    if not cell.metrics:
        return
    stalls = []
    for trial in (trial for trial in cell.trials if not trial.cycle):
        usual = median(trial.step_ms)
        stalls += [(ms, usual) for ms in trial.step_ms if ms > _STALL * usual]
    lost = sum(ms - usual for ms, usual in stalls) / sum(sum(trial.step_ms) for trial in cell.trials)
    if lost > _STALLED:
        compiled = any(trial.compiles_in_window for trial in cell.trials)
        remedy = "It compiled again while it was timed" if compiled else "Look for new shapes, or for a busy host"
        yield (
            f"{counted(len(stalls), 'step')} took up to {significant(max(stalls)[0])} ms, against a median of "
            f"{significant(max(stalls)[1])}, which cost {lost:.0%} of the time. {remedy}"
        )


def _cost_of_a_shape(cell: Cell) -> float:
    """A trial may have met only one new shape, and the very first can cost ten times what the others do."""
    return median([trial.shape_cost_ms for trial in cell.trials if trial.shape_cost_ms is not None] or [0])


def _shape_cost(cell: Cell, baseline: Cell) -> str | None:
    if not cell.metrics or (cost := _cost_of_a_shape(cell)) < max(_SHAPE_MS, cell.metrics.step_ms / 2):
        return None
    shapes = max(trial.shapes or 0 for trial in cell.trials)
    text = (
        f"each new shape costs it {roughly(cost)} ms, once, which its speed leaves out. "
        f"With {roughly(shapes)} shapes or more, that is at least {significant(cost * shapes / 1000, 2)} s in all"
    )
    gain = baseline.metrics.step_ms - cell.metrics.step_ms if baseline.metrics else 0
    more = shapes * (cost - _cost_of_a_shape(baseline))
    if gain > 0 and more > 0:
        name = baseline.config.attention_name
        return f"{text}. Winning that back from {name} takes {roughly(more / gain)} steps or more"
    return f"{text}. Padding to a multiple of 64 gives fewer shapes"


def _real_share(cell: Cell) -> float:
    return sum(trial.tokens or 0 for trial in cell.trials) / sum(trial.slots or 0 for trial in cell.trials)


def _remedy_for_a_scripts_padding(cell: Cell, real: float) -> str:
    if (needed := fmean(trial.needed_share or 1 for trial in cell.trials)) < _REAL_TOKENS:
        return (
            'Pad to the longest row of each batch (with transformers: padding="longest" for the tokenizer, or '
            f"DataCollatorWithPadding). That leaves {significant(1 / needed, 2)}× fewer places to compute"
        )
    return (
        "Put rows of like length into one batch, as Trainer's group_by_length does, or pack them with "
        f"DataCollatorWithFlattening: {at_most(1 - real)}"
    )


def _padding_waste(cell: Cell) -> Costed:
    if "unpadded" in cell.remarks or not all(trial.tokens for trial in cell.trials):
        return
    if (real := _real_share(cell)) < _REAL_TOKENS:
        remedy = "Use longer rows" if cell.config.data.batching == "packed" else "Pack the documents, or unpad them"
        if cell.config.script:
            remedy = _remedy_for_a_scripts_padding(cell, real)
        if cell.causes and cell.causes.own_cu_seqlens:
            remedy = "The model takes it out for attention. That should happen once around all layers, and not in each"
        yield 1 - real, f"{1 - real:.0%} of a batch's places are padding. {remedy}"


def _layout_copy(cell: Cell) -> Iterator[str]:
    """A built-in backend's lines are nothing that a user can change, and a script's answer has no use for them."""
    is_built_in = cell.config.attention_name in BUILT_IN
    if cell.metrics and cell.copies and not (is_built_in and cell.config.script):
        count, size = sum(copy.count for copy in cell.copies), sum(copy.bytes for copy in cell.copies)
        places = ", ".join(copy.where for copy in cell.copies)
        where = "by the backend" if is_built_in else f"at {places}. Pass a view, if the kernel takes strides"
        yield f"q, k or v is copied {counted(count, 'time')} a forward pass ({significant(size / 2**20)} MiB), {where}"


def _attention_share(cell: Cell) -> Iterator[str]:
    share = cell.profile.attention_share if cell.profile and cell.metrics else None
    if cell.written_out and cell.config.attention == AS_IS:  # its share is that of the plain formula, and no bound
        return
    # Where the GPU waits, a backend with fewer launches can gain more than its kernels' time.
    if share is not None and share < _SMALL_SHARE and not gpu_waits(cell) and not cell.not_swapped:
        assert cell.profile
        heaviest = listed(list(cell.profile.module_shares)[:2])
        rest = f". The heaviest parts are {heaviest}" if heaviest else ""
        yield f"attention is {share:.0%} of the step, so no kernel can gain more than {1 / (1 - share):.2f}×{rest}"


def _same_kernels(cells: list[Cell]) -> dict[str, str]:
    """For each cell that launches the kernels of an earlier one, that one's backend."""

    def rivals(cell: Cell) -> str:
        return cell.config.model_dump_json(exclude={"attention"}) + str(cell.kernels)

    named = (
        cell
        for cell in cells
        if cell.metrics and cell.kernels and not (cell.profile and cell.profile.generated_kernels)
    )
    return {cell.id: first.config.attention_name for first, *rest in partition(named, rivals).values() for cell in rest}


_FINDERS: dict[FindingKind, Callable[[Cell], Iterator[str]]] = {
    "ruined_weights": _ruined_weights,
    "swapped_axes": _swapped_axes,
    "document_leak": _document_leak,
    "fragile": _fragile,
    "left_out": _unmeasured_part,
    "not_swapped": _not_swapped,
    "noisy": _noisy,
    "busy_host": _busy_host,
    "fallback": _fallback,
    "mask_cost": _mask_cost,
    "slow_path": _slow_path,
    "graphs_per_shape": _graphs_per_shape,
    "graph_break": _graph_break,
    "recompile": _recompile,
    "host_sync": _host_sync,
    "stall": _stall,
    "unsettled": _unsettled,
    "attention_share": _attention_share,
    "layout_copy": _layout_copy,
}
_FINDERS_OF_A_COST: dict[FindingKind, Callable[[Cell], Costed]] = {
    "planning": _planning,
    "launch_bound": _launch_bound,
    "padding_waste": _padding_waste,
    **FINDERS,
}
FAULTS = ("ruined_weights", "swapped_axes", "document_leak", "suspect_call")  # of the training, which no time outweighs
KINDS_BY_WEIGHT = [*_FINDERS, *_FINDERS_OF_A_COST, "same_kernel"]
KINDS_BY_WEIGHT.insert(KINDS_BY_WEIGHT.index("fragile"), "suspect_call")
KINDS_BY_WEIGHT.insert(KINDS_BY_WEIGHT.index("host_sync"), "gap")
KINDS_BY_WEIGHT.insert(KINDS_BY_WEIGHT.index("gap"), "shape_cost")
