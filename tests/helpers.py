from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from attnbench.attention.backend import UnavailableError
from attnbench.attention.registry import backend_names, get_backend, known_backends
from attnbench.config.expand import Machine
from attnbench.config.experiment import Experiment
from attnbench.fit.run import fit_experiment
from attnbench.runner.folder import RunFolder
from attnbench.runner.run import run_experiment
from attnbench.workloads.set_up import make_workload

ROOT = Path(__file__).parent.parent
FAULTS = str(Path(__file__).with_name("faults.py"))
CPU = torch.device("cpu")
QUICK = {"trials": 1, "seconds": 0.02, "min_steps": 2}

# Before 3.7, it fails with current NumPy.
needs_the_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() or not find_spec("triton") or Version(version("triton")) < Version("3.7"),
    reason="needs Triton 3.7 or newer, and no GPU",
)


class Unwatched:
    """Stands for a run's `Progress`, and ignores all its events."""

    def planned(self, cells):
        pass

    def stage(self, title, total=None):
        pass

    def finished(self, cell, outcome):
        pass

    def reached(self, cell, step, outcome):
        pass

    def note(self, text):
        pass


def usual_dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def installed(name, device):
    """The backend, or a skip where its library or its kind of device is missing. No refusal is a reason to skip."""
    backend = get_backend(name)
    if device.type not in backend.limits.supports:
        pytest.skip(f"{name} needs a CUDA device")
    if device.type == "cuda" and not backend.limits.runs_on(torch.cuda.get_device_capability(device)):
        pytest.skip(f"{name} needs another card")
    try:
        backend.load()
    except UnavailableError as error:
        if error.status != "missing":
            raise
        pytest.skip(str(error))
    return backend


def accepting(name, problem):
    """A backend that must accept `problem`."""
    backend = installed(name, problem.device)
    backend.require(problem)
    return backend


def cells_of(config, *overrides, device="cpu"):
    precision = "32-true" if device == "cpu" else "bf16-mixed"
    experiment = Experiment(config, overrides)
    options = {backend.name: dict(backend.options) for backend in known_backends()}
    return experiment.plan(Machine(device, precision, backend_names(), not experiment.settings.plugins, options)).cells


def workload_of(tmp_path, device=CPU, **config):
    (cell,) = cells_of(config, device=device.type)
    workload = make_workload(cell.config, device, tmp_path / "data")
    workload.use(workload.backend)
    return workload


TINY = {
    "model": {"name": "gpt2", "preset": "tiny"},
    "data": {"batch_size": 2, "seq_len": 64},
    "device": "cpu",
    "measure": QUICK,
}


def tiny_run(folder, shard=None, **config):
    """Through real child processes."""
    return run_experiment(Experiment(TINY | config), RunFolder(Path(folder)), Unwatched(), shard)


def tiny_fit(folder, progress=None, **config):
    return fit_experiment(Experiment(TINY | config), RunFolder(Path(folder)), progress or Unwatched())


def by_backend(results):
    return {cell.config.attention: cell for cell in results.cells}
