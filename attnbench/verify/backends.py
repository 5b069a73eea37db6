"""Finds out what this machine has."""

import platform
import re
import subprocess
from contextlib import suppress
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any

import psutil
import torch

import attnbench
from attnbench.attention.backend import Backend, UnavailableError
from attnbench.attention.catalog import ENTRY_POINT_GROUP, FEATURES
from attnbench.attention.check import check_operator
from attnbench.attention.check.case import WrongError
from attnbench.attention.check.examples import EXAMPLES, example
from attnbench.attention.registry import backend_names, get_backend, known_backends
from attnbench.errors import InputError
from attnbench.nvml import Gpu
from attnbench.processes.messages import BackendReport, BackendsJob, Probed
from attnbench.results.record import Device, Environment


def probe(job: BackendsJob) -> Probed:
    wanted = job.workplace.device
    for name in job.names:
        with suppress(ValueError, UnavailableError):  # the config's check, or the backend's own row, says why
            get_backend(name)
    backends = known_backends()
    if wanted.startswith("cuda") and (torch.device(wanted).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs, so no {wanted}", key="device"
        )
    versions = {
        "attnbench": attnbench.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lightning": version("lightning"),
        "transformers": version("transformers"),
    }
    for library in (backend.library for backend in backends if backend.library):
        if found := library.version():
            versions[library.name] = found
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.dist:
            versions[entry.dist.name] = entry.dist.version
    driver, gpus = None, []
    if wanted == "cpu" or not torch.cuda.is_available():
        device, precision = _cpu(), "32-true"
    else:
        index = 0 if wanted == "auto" else torch.device(wanted).index or 0
        card = usable_card(index)
        gpus = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(index, torch.cuda.device_count())]
        gpu = Gpu(gpus[0])
        device = Device(
            type="cuda",
            name=card.name,
            index=index,
            uuid=gpu.uuid,
            memory_bytes=card.total_memory,
            capability=(card.major, card.minor),
            power_limit_w=gpu.power_limit(),
            exclusive=gpu.is_exclusive(),
        )
        driver, precision = gpu.driver(), "bf16-mixed" if card.major >= 8 else "16-mixed"
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    environment = Environment(
        versions=versions, device=device, driver=driver, git_commit=_git_commit(), platform=platform.platform()
    )
    options = {backend.name: dict(backend.options) for backend in backends}
    return Probed(environment, precision, backend_names(), options, gpus)


def usable_card(index: int) -> Any:
    """Return the card's properties, or raise InputError if every row would crash on it."""
    if torch.version.hip:
        raise InputError("this torch is built for ROCm, and attnbench runs on NVIDIA's GPUs. Use device=cpu")
    older = "Install a build for an older CUDA, such as cu126 from pytorch.org, or use device=cpu"
    try:
        card = torch.cuda.get_device_properties(index)
    except RuntimeError as error:
        cause = str(error).partition(". ")[0]
        raise InputError(
            f"torch {torch.__version__} cannot start CUDA: {cause}. Update the driver. Or: {older}"
        ) from error
    built = [(name[:2], divmod(int(re.sub(r"\D", "", name)), 10)) for name in torch.cuda.get_arch_list()]
    # Machine code runs on later cards of its own generation, and PTX on all later ones.
    if not any(since <= (card.major, card.minor) and (kind != "sm" or since[0] == card.major) for kind, since in built):
        advice = older if all(since > (card.major, card.minor) for _, since in built) else "Install a newer torch"
        raise InputError(f"torch {torch.__version__} has no kernels for the {card.name}. {advice}")
    return card


def _cpu() -> Device:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return Device(type="cpu", name=name, memory_bytes=psutil.virtual_memory().total, threads=torch.get_num_threads())


def _git_commit() -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def report_backend(job: BackendsJob) -> BackendReport:
    backend, device = get_backend(job.names[0]), torch.device(job.workplace.device)
    features = [name for name in FEATURES if name in backend.limits.supports.get(device.type, backend.limits.features)]
    try:
        backend.load()
        return BackendReport(backend.summary, features, "ok", _try_examples(backend, device, job.check))
    except UnavailableError as error:
        return BackendReport(backend.summary, features, error.status, str(error))
    except WrongError as error:
        return BackendReport(backend.summary, features, "wrong", str(error))


def _try_examples(backend: Backend, device: torch.device, check: bool) -> str:
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    accepted, refusals = 0, []
    for name in EXAMPLES:
        problem, lengths = example(name, dtype, device)
        if backend.limits.refuse_anywhere(problem):
            continue
        try:
            backend.require(problem)
            accepted += 1
            if check:
                torch.compiler.reset()
                check_operator(backend, problem, lengths)
        except UnavailableError as error:
            refusals.append(error.reason)
        except WrongError as error:
            raise WrongError(f"{name}: {error}") from error
    if not accepted:
        raise UnavailableError("unsupported", refusals[0] if refusals else "it accepts none of the example problems")
    return f"passed {accepted} checks in {str(dtype).removeprefix('torch.')}" if check else ""
