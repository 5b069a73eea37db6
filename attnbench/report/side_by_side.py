"""Several runs in one report: two GPUs, or two versions of torch."""

from attnbench.report.labels import cell_label, varying_keys
from attnbench.report.table import Grid, speeds_or_statuses
from attnbench.results.compare import facts
from attnbench.results.matching import same_cells
from attnbench.results.record import Results

_TOO_FINE = ("platform", "driver", "power limit", "cuda", "cudnn", "triton", "python")


def run_names(runs: list[Results]) -> list[str]:
    """Name runs by what sets their environments apart."""
    known = [facts(run.environment) for run in runs]
    differing = [key for key in dict.fromkeys(k for f in known for k in f) if len({f.get(key) for f in known}) > 1]
    keys = [key for key in differing if key not in _TOO_FINE][:2]
    names = [
        ", ".join([run.name, *(f[key] if key == "device" else f"{key} {f.get(key, 'none')}" for key in keys)])
        for run, f in zip(runs, known, strict=True)
    ]
    return names if len(set(names)) == len(names) else [f"{number}: {name}" for number, name in enumerate(names, 1)]


def side_by_side(runs: list[Results]) -> Grid:
    matched = same_cells(runs)
    configs = [same[min(same)].config for same in matched]
    keys, rows = varying_keys(configs), []
    for config, same in zip(configs, matched, strict=True):
        speeds = dict(zip(same, speeds_or_statuses(list(same.values())), strict=True))
        rows.append([cell_label(config, keys), *(speeds.get(n, "") for n in range(len(runs)))])
    return Grid("Tokens a second in each run. `attnbench compare` gives intervals", ["cell", *run_names(runs)], rows)
