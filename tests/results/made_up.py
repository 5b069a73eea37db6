"""Results with invented timings, for what does not need a real run."""

from attnbench.config.expand import Machine
from attnbench.config.experiment import Experiment
from attnbench.results.crossovers import length_of
from attnbench.results.record import Cell, Check, Device, Environment, Invocation, Memory, Results, Trial
from attnbench.results.summary import summarise

CARD = Device(type="cuda", name="Test card", memory_bytes=80 << 30, capability=(8, 0), power_limit_w=400)


def planned(config, *overrides, backends=()):
    """Checked cells without trials. Any backend name will do."""
    model = {} if "script" in config else {"model": "gpt2"}
    source = config if isinstance(config, str) else {"plugins": [__file__]} | model | config
    plan = Experiment(source, overrides).plan(Machine("cuda", "bf16-mixed", backends, all_backends_known=False))
    check = Check(operator=0.3, model=0.2)
    return Results(
        name="made-up",
        command="attnbench run made-up.yaml",
        invocation=Invocation(config="made-up.yaml"),
        started="2026-01-01T00:00:00+00:00",
        environment=Environment(versions={"torch": "2.11.0"}, device=CARD, platform="Linux"),
        config=plan.config,
        folder="runs/made-up" if "script" in config else None,
        method="rounds",
        measure=plan.settings.measure,
        cells=[Cell(**vars(cell), check=check) for cell in plan.cells],
    )


def add_trial(cell, it_per_s, peak=2 << 30, **fields):
    tokens = 10 * cell.config.data.batch_size * length_of(cell.config)
    memory = Memory(peak_bytes=peak, weights_bytes=1 << 28, gradients_bytes=1 << 28, optimizer_bytes=1 << 29)
    samples = {"seconds": 10 / it_per_s, "step_ms": [1000 / it_per_s] * 10, "tokens": tokens, "slots": tokens}
    setup = {"round": len(cell.trials), "flops": None, "warmup_steps": 8, "steady": True, "memory": memory}
    cell.trials.append(Trial(**samples | setup | fields))
    cell.status, cell.reason = "ok", None


def timed(speed, config=None, *overrides):
    """`speed` gives a cell's it/s, a list with each trial's, or its status and reason.

    A dict of them by backend also makes the sweep.
    """
    by_name = isinstance(speed, dict)
    results = planned(({"sweep": {"attention": list(speed)}} if by_name else {}) | (config or {}), *overrides)
    for cell in results.cells:
        outcome = speed[cell.config.attention] if by_name else speed(cell.config)
        if isinstance(outcome, tuple):
            cell.status, cell.reason = outcome
            continue
        trials = outcome if isinstance(outcome, list) else [outcome * scatter for scatter in (0.9999, 1.0, 1.0001)]
        for it_per_s in trials:
            add_trial(cell, it_per_s)
    summarise(results)
    return results


HOSTILE = (
    "=1+1 <script>alert(1)</script> <img src=//localhost/x onerror=alert(2)> [a](b) ![c](d) | `e` *f* _g_ ~~h~~ "
    "$x^$ &amp; {{ 7*7 }} [red]x[/red] @someone\n\x1b[2J\r# heading"
)


def hostile():
    """With markup wherever a name or an error text can stand."""
    results = timed({"sdpa_flash": 10, "</svg><b>$^$": 20, "@sum": ("crashed", HOSTILE)}, {"env": {"NOTE": HOSTILE}})
    results.name = results.command = HOSTILE
    results.invocation = Invocation(config=HOSTILE)
    results.environment.device = CARD.model_copy(update={"name": HOSTILE})
    results.cells[0].trials[0].noise = HOSTILE
    summarise(results)
    return results
