"""Derives each cell's metrics and comparison from the raw trials."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean, median, quantiles
from typing import Any

from attnbench.results.findings import add_findings
from attnbench.results.ranking import against_baselines, choose_units, partition, speed_ratio, speeds, store_standings
from attnbench.results.record import Cell, Metrics, Peak, Results, StepTimes, peak_key
from attnbench.results.statistics import mean_interval


def summarise(results: Results, other_shards: Sequence[Cell] = ()) -> None:
    choose_units([*results.cells, *other_shards])
    comparisons = against_baselines(results.cells, results.measure.trials, results.method)
    threads = results.environment.device.threads
    for cell in results.cells:
        peak = results.peaks.get(peak_key(cell.config))
        cell.metrics = _metrics(cell, peak, threads) if cell.status == "ok" else None
        cell.vs_baseline = comparisons.get(cell.id)
        if cell.compile and cell.trials:
            cell.compile.warm_seconds = median(trial.compile_seconds for trial in cell.trials)
        if cell.metrics and cell.profile and (attention := cell.profile.attention_ms) is not None:
            # On CPU both come from the same few steps. On a GPU, kernels leave gaps that belong to the step.
            step_ms = cell.metrics.step_ms if cell.profile.launches else cell.profile.total_ms
            if cell.profile.not_swapped_ms is not None or not cell.not_swapped:
                cell.profile.attention_share = min(1.0, (attention + (cell.profile.not_swapped_ms or 0)) / step_ms)
    _add_attention_ratios(results.cells)
    _add_break_even_steps(results.cells)
    _add_scaling_efficiency(results.cells)
    store_standings(results)
    add_findings(results)


def _add_attention_ratios(cells: list[Cell]) -> None:
    shares = {
        cell.id: cell.profile.attention_ms * cell.metrics.it_per_s
        for cell in cells
        if cell.metrics and cell.profile and cell.profile.attention_ms
    }
    by_id = {cell.id: cell for cell in cells}
    for cell in cells:
        if (versus := cell.vs_baseline) and cell.id in shares and versus.cell in shares:
            versus.attention_ratio = speed_ratio(cell, by_id[versus.cell]) * shares[versus.cell] / shares[cell.id]


def _add_scaling_efficiency(cells: list[Cell]) -> None:
    for twins in partition(cells, lambda cell: cell.config.model_dump_json(exclude={"devices", "strategy"})).values():
        alone = next((c for c in twins if c.metrics and c.config.devices == 1 and c.config.strategy == "ddp"), None)
        for cell in twins:
            if alone and cell.metrics and cell.config.devices > 1:
                cell.metrics.scaling_efficiency = speed_ratio(cell, alone) / cell.config.devices


def _add_break_even_steps(cells: list[Cell]) -> None:
    """A script's row that has no uncompiled twin is set against the script as it is."""
    uncompiled = {cell.id: cell for cell in cells if cell.metrics and not cell.is_compiled}
    for twins in partition(cells, lambda cell: cell.config.model_dump_json(exclude={"compile"})).values():
        twin = next((cell for cell in twins if cell.id in uncompiled), None)
        for cell in twins:
            eager = twin or (uncompiled.get(cell.baseline) if cell.config.script else None)
            if cell.compile and cell.metrics and eager:
                # In tokens, since `batch_size: max` can give the two different steps.
                gain = (speed_ratio(cell, eager) - 1) / cell.metrics.it_per_s
                cell.compile.break_even_steps = max(1.0, cell.compile.seconds / gain) if gain > 0 else None


def _metrics(cell: Cell, peak: Peak | None, threads: int | None) -> Metrics:
    it_per_s, interval = mean_interval([trial.it_per_s for trial in cell.trials])
    steps = [ms for trial in cell.trials for ms in trial.step_ms]
    cuts = quantiles(steps, n=100, method="inclusive") if len(steps) > 1 else steps * 99
    memory = max((trial.memory for trial in cell.trials if trial.memory), key=lambda m: m.peak_bytes, default=None)
    flop_rates = [trial.flops / trial.seconds for trial in cell.trials if trial.flops]
    # On CPU, the ranks of a node share the threads that the peak was measured with.
    peak_shares = cell.trials[0].ranks * (max(1, threads // cell.config.devices) / threads if threads else 1)
    parts = ("weights", "gradients", "optimizer", "activations")
    return Metrics(
        it_per_s=it_per_s,
        it_per_s_ci=interval,
        tokens_per_s=geometric_mean(speeds(cell, "tokens")) if cell.unit == "tokens" else None,
        step_ms=1000 / it_per_s,
        step_ms_percentiles=StepTimes(p50=cuts[49], p90=cuts[89], p99=cuts[98]),
        peak_memory_bytes=memory.peak_bytes if memory else None,
        reserved_memory_bytes=memory.reserved_bytes if memory else None,
        memory_split_bytes={part: getattr(memory, f"{part}_bytes") for part in parts} if memory else None,
        tflops=geometric_mean(flop_rates) / 1e12 if flop_rates else None,
        mfu=geometric_mean(flop_rates) / peak.flops_per_s / peak_shares if peak and flop_rates else None,
        **_energy(cell),
    )


def _energy(cell: Cell) -> dict[str, Any]:
    powers = [(trial, trial.power) for trial in cell.trials if trial.power]
    watts = [power.watts for _, power in powers if power.watts]
    joules = [power.watts / trial.speed("tokens") for trial, power in powers if power.watts and cell.unit == "tokens"]
    clocks = [power.sm_mhz for _, power in powers if power.sm_mhz]
    figures = {"watts": watts, "joules_per_token": joules, "sm_mhz": clocks}
    limits = sorted({limit for _, power in powers for limit in power.limited_by})
    return {name: fmean(values) for name, values in figures.items() if values} | {"limited_by": limits}
