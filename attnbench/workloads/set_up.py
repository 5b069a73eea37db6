"""Sets a process up for one cell, and builds its workload."""

import os
from pathlib import Path

import torch
from torch.nn.attention import current_flash_attention_impl, restore_flash_attention_impl

from attnbench.attention import intercept
from attnbench.attention.backend import Backend, UnavailableError
from attnbench.attention.catalog import BUILT_IN
from attnbench.config.schema import CellConfig
from attnbench.config.workloads import HfSettings, OwnSettings
from attnbench.loop.compile import allow_warm_starts, key_the_cache_by_sdpa_kernels
from attnbench.loop.ranks import Ranks
from attnbench.processes.messages import CellJob, Task, TrainingJob
from attnbench.versions import require_recent
from attnbench.workloads.base import AsIs
from attnbench.workloads.builtin import BuiltInWorkload
from attnbench.workloads.operator import OperatorWorkload
from attnbench.workloads.steppable import SteppableWorkload


def make_workload(
    config: CellConfig, device: torch.device, data_cache: Path, ranks: Ranks | None = None
) -> SteppableWorkload:
    kind: type[SteppableWorkload] = BuiltInWorkload
    if config.op:
        kind = OperatorWorkload
    elif isinstance(config.model, OwnSettings):
        from attnbench.workloads.user_model import UserModelWorkload  # it needs Lightning

        intercept.install()
        kind = UserModelWorkload
    elif isinstance(config.model, HfSettings):
        require_recent("transformers", "a transformers model by name")
        from attnbench.workloads.hf.workload import HfWorkload  # transformers takes seconds to import

        kind = HfWorkload
    return kind(config, device, data_cache, ranks)


def set_up(job: CellJob) -> SteppableWorkload:
    config, device, cache = job.config, torch.device(job.workplace.device), job.workplace.cache
    assert cache
    if isinstance(job, TrainingJob) and job.rank and device.type == "cuda":
        device = torch.device("cuda", device.index + job.rank.local)
    elif isinstance(job, TrainingJob):
        torch.set_num_threads(max(1, torch.get_num_threads() // config.devices))
    # The cache's key leaves out things that cells differ in, such as the autocast dtype.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / job.id)
    os.environ["TRITON_CACHE_DIR"] = str(cache / job.id / "triton")
    if current_flash_attention_impl() and all(name in BUILT_IN for name in config.backend_names):
        restore_flash_attention_impl()  # a plugin has switched PyTorch's own kernels, for the sake of its own row
    allow_warm_starts()
    key_the_cache_by_sdpa_kernels()
    torch.set_float32_matmul_precision("high" if config.train.tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = config.train.tf32
    if device.type == "cuda":
        torch.set_num_threads(1)  # the host's tensors are small, and idle OpenMP threads spin
        torch.autograd.set_multithreading_enabled(False)  # with one device, its thread only adds a hand-over
        if job.task != Task.REFUSAL:
            torch.cuda.set_device(device)
            _limit_memory(config.memory_limit, device, enforce=job.task in (Task.TRIAL, Task.FIT, Task.SIZE))
    return make_workload(config, device, cache / "data", Ranks(job.rank if isinstance(job, TrainingJob) else None))


def ready_workload(job: CellJob) -> SteppableWorkload:
    """As `set_up`, with the cell's backend in use."""
    workload = set_up(job)
    workload.use(workload.backend)
    return workload


def _limit_memory(limit: int | None, device: torch.device, *, enforce: bool) -> None:
    """Apply `memory_limit`, which the check may exceed since it is no part of training."""
    total = torch.cuda.get_device_properties(device).total_memory
    if limit and limit > total:
        raise UnavailableError("unsupported", f"memory_limit is above this card's {total / 2**30:.0f} GiB")
    if limit and enforce:
        torch.cuda.set_per_process_memory_fraction(limit / total, device)


def accepted_backend(workload: SteppableWorkload) -> Backend:
    """Return the cell's backend, or raise UnavailableError if the cell cannot run here."""
    config = workload.config
    backend = workload.backend
    if not isinstance(backend, AsIs):
        workload.require_reachable()
    for problem in workload.problems():
        backend.require(problem)
    if workload.device.type == "cpu" and config.precision == "16-mixed":
        raise UnavailableError("unsupported", "Lightning has no 16-mixed on CPU. Use 32-true or bf16-mixed")
    if workload.device.type == "cpu" and config.compile.mode == "reduce-overhead":
        raise UnavailableError("unsupported", "reduce-overhead means CUDA graphs, which need a GPU. Use inductor")
    if workload.device.type == "cpu" and config.strategy == "fsdp":
        raise UnavailableError("unsupported", "Lightning has no FSDP on CPU. Use ddp")
    if workload.device.type == "cuda" and config.devices > (there := torch.cuda.device_count() - workload.device.index):
        slurm = ". Under Slurm each task must see them all: use --gpus-per-node" if "SLURM_JOB_ID" in os.environ else ""
        raise UnavailableError("unsupported", f"it needs {config.devices} GPUs, and this process sees {there}{slurm}")
    if config.pass_ == "backward" and config.compile.cuda_graphs:
        raise UnavailableError("unsupported", "a CUDA graph replays no backward pass without its forward pass")
    return backend


def try_backend(job: CellJob) -> None:
    accepted_backend(set_up(job))


def try_data(job: CellJob) -> None:
    workload = set_up(job)
    workload.problems()
    workload.batches(0)[0]
    workload.require_reachable()
