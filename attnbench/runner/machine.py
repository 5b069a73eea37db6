"""Questions for the machine that need no run folder: what it is, what works on it, what it would refuse."""

import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from attnbench.config.expand import Machine, PlannedCell
from attnbench.config.experiment import Experiment, RunPlan
from attnbench.errors import InputError
from attnbench.processes.forked import Forked
from attnbench.processes.messages import BackendReport, BackendsJob, CellJob, Failed, Job, Probed, Task, Workplace
from attnbench.report.progress import Progress
from attnbench.results.record import Environment
from attnbench.runner.gpu_lock import locked
from attnbench.runner.side_by_side import answers, capacity
from attnbench.runner.state import require_a_usable_source

_TIMEOUT = 600


@dataclass(frozen=True)
class Survey:
    environment: Environment
    plan: RunPlan
    gpus: list[str]
    backends: list[str]

    def workplace(self, cache: Path) -> Workplace:
        return Workplace(device_name(self.environment), self.plan.settings.plugins, cache, tuple(self.backends))


def device_name(environment: Environment) -> str:
    return "cpu" if environment.device.type == "cpu" else f"cuda:{environment.device.index}"


def probe(
    workplace: Workplace,
    timeout: float = _TIMEOUT,
    with_options: tuple[str, ...] = (),
    import_meanwhile: tuple[str, ...] = (),
) -> Probed:
    """It takes seconds, since it waits for torch to load. This process can spend them on its own slow imports."""
    job = BackendsJob(Task.PROBE, workplace, with_options)
    with tempfile.TemporaryDirectory() as scratch, Forked(job, Path(scratch) / "log", timeout) as child:
        for module in import_meanwhile:
            import_module(module)
        answer: Probed | Failed = child.receive()
    if isinstance(answer, Failed):
        raise InputError(f"cannot {'load the plugins' if workplace.plugins else 'query the device'}: {answer.reason}")
    return answer


def survey(experiment: Experiment, import_meanwhile: tuple[str, ...] = ()) -> Survey:
    settings = experiment.settings
    with_options = tuple(
        {name for cell in experiment.early_cells if cell.config.options for name in cell.config.backend_names}
    )
    try:
        workplace, timeout = Workplace(settings.device, settings.plugins), max(60, settings.measure.timeout)
        found = probe(workplace, timeout, with_options, import_meanwhile)
    except InputError as error:
        raise experiment.located(error) from None
    machine = Machine(found.environment.device.type, found.precision, found.backends, options=found.options)
    plan = experiment.plan(machine)
    gpus = found.gpus[: max(cell.config.devices for cell in plan.cells)]
    return Survey(found.environment, plan, gpus, found.backends)


def refusals(found: Survey, cells: list[PlannedCell], progress: Progress) -> dict[str, Failed]:
    """Ask which cells would be refused, and give each one's failure by its id."""
    used = found.gpus[:1] if any(cell.config.is_intercepted for cell in cells) else []
    with locked(used, progress), tempfile.TemporaryDirectory() as scratch:
        workplace = found.workplace(Path(scratch))
        jobs = [
            CellJob(Task.LOAD_BACKEND if cell.config.script else Task.REFUSAL, workplace, cell.id, cell.config.smallest)
            for cell in cells
        ]

        def start(job: Job, width: int) -> Forked:
            return Forked(job, Path(scratch) / "log", found.plan.settings.measure.timeout, forgiving=True)

        outcomes = {job.id: answer for job, answer in answers(jobs, capacity(found.environment.device), start)}
    require_a_usable_source(list(outcomes.values()))
    return {own: answer for own, answer in outcomes.items() if isinstance(answer, Failed)}


def backend_reports(
    device: str, plugins: tuple[str, ...], check: bool, progress: Progress
) -> tuple[Environment, dict[str, BackendReport]]:
    found = probe(Workplace(device, plugins))
    workplace = Workplace(device_name(found.environment), plugins)
    reports = {}
    with locked(found.gpus[:1] if check else [], progress), tempfile.TemporaryDirectory() as scratch:
        jobs = [BackendsJob(Task.REPORT_BACKEND, workplace, (name,), check) for name in found.backends]
        for job, answer in answers(
            jobs, capacity(found.environment.device), lambda job, _: Forked(job, Path(scratch) / "log", 3 * _TIMEOUT)
        ):
            failed = isinstance(answer, Failed)
            reports[job.names[0]] = BackendReport("", [], answer.status, answer.reason) if failed else answer
    return found.environment, {name: reports[name] for name in found.backends}
