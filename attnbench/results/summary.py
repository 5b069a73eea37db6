"""Derives each cell's metrics and comparison from the raw trials."""

from statistics import geometric_mean, median, quantiles

from attnbench.results.findings import add_findings
from attnbench.results.ranking import against_baselines, speeds
from attnbench.results.record import Cell, Metrics, Peak, Results, StepTimes, peak_key
from attnbench.results.statistics import mean_interval


def summarise(results: Results) -> None:
    comparisons = against_baselines(results.cells, results.measure.trials)
    for cell in results.cells:
        cell.metrics = _metrics(cell, results.peaks.get(peak_key(cell.config))) if cell.status == "ok" else None
        cell.vs_baseline = comparisons.get(cell.id)
        if cell.compile and cell.trials:
            cell.compile.warm_seconds = median(trial.compile_seconds for trial in cell.trials)
    add_findings(results)


def _metrics(cell: Cell, peak: Peak | None) -> Metrics:
    it_per_s, interval = mean_interval([trial.it_per_s for trial in cell.trials])
    steps = [ms for trial in cell.trials for ms in trial.step_ms]
    cuts = quantiles(steps, n=100, method="inclusive") if len(steps) > 1 else steps * 99
    memory = max((trial.memory for trial in cell.trials if trial.memory), key=lambda m: m.peak_bytes, default=None)
    flop_rates = [trial.flops / trial.seconds for trial in cell.trials if trial.flops]
    parts = ("weights", "gradients", "optimizer", "activations")
    return Metrics(
        it_per_s=it_per_s,
        it_per_s_ci=interval,
        tokens_per_s=geometric_mean(speeds(cell)),
        step_ms=1000 / it_per_s,
        step_ms_percentiles=StepTimes(p50=cuts[49], p90=cuts[89], p99=cuts[98]),
        peak_memory_bytes=memory.peak_bytes if memory else None,
        reserved_memory_bytes=memory.reserved_bytes if memory else None,
        memory_split_bytes={part: getattr(memory, f"{part}_bytes") for part in parts} if memory else None,
        mfu=geometric_mean(flop_rates) / peak.flops_per_s if peak and flop_rates else None,
    )
