"""Runs one job in a child process. Here, and nowhere else, an exception becomes a status."""

import faulthandler
import os
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name

import torch

from attnbench.attention import compat, intercept
from attnbench.attention.backend import UnavailableError, UnreachableError
from attnbench.attention.check.case import RuinedWeightsError, WrongError
from attnbench.attention.registry import known_backends
from attnbench.config.secrets import secrets_of
from attnbench.config.workloads import OwnSettings
from attnbench.errors import InputError
from attnbench.processes import messages as jobs
from attnbench.redaction import redact_message, remember
from attnbench.source_lines import calling_line
from attnbench.user_code import run_file

_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "can't allocate memory", "cudaErrorMemoryAllocation")
_LOST_ANOTHER_RANK = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL", "gloo")
_ATTENTION = Path(intercept.__file__).parent.parent
# Lines that torch adds to every error of a kind.
_ADVICE = ("Hint:", "Search for `", "CUDA kernel errors might", "For debugging", "Compile with `")


def preload(stage: int) -> None:
    """Import what every child would otherwise spend seconds on, up to this one of `Imports`."""
    if stage < jobs.Imports.COMPILER:
        return
    with_lightning = stage >= jobs.Imports.LIGHTNING
    for task in jobs.Task:
        if with_lightning or task != jobs.Task.FIT:
            resolve_name(f"attnbench.{task}")
    if with_lightning:
        import_module("attnbench.workloads.user_model")
    known_backends()
    for module in ("torch._dynamo", "torch._inductor.compile_fx", "torch.nn.attention.flex_attention"):
        import_module(module)
    compat.torch_key()
    has_driver = Path("/dev/nvidiactl").exists()  # asking torch could start CUDA, which no fork survives
    if has_driver and (triton := import_module("torch._inductor.runtime.triton_compat")).HAS_TRITON:
        triton.triton_key()  # a hash of its whole library


def work(connection: Connection) -> None:
    job, directory = connection.recv()
    os.chdir(directory)
    if isinstance(job, jobs.CellJob):
        remember(secrets_of(job.config))
    faulthandler.enable()
    if job.workplace.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Lightning would start CUDA, to save its random state
    try:
        connection.send(_answer(job, connection))
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # Ctrl-C never reaches a child
        traceback.print_exc()
        connection.send(failure_of(error))


def _answer(job: jobs.Job, connection: Connection) -> object:
    if isinstance(job, jobs.CellJob) and isinstance(job.config.model, OwnSettings):
        intercept.install()  # a plugin's file can be the model's, too
    for plugin in job.workplace.plugins:
        run_file(Path(plugin))
    task = resolve_name(f"attnbench.{job.task}")
    return task(job, connection) if isinstance(job, jobs.TrainingJob) else task(job)


def failure_of(error: BaseException) -> jobs.Failed | jobs.BadInput:
    if isinstance(error, InputError):
        return jobs.BadInput(error.message, error.key)
    if isinstance(error, UnavailableError):
        unreachable = isinstance(error, UnreachableError)
        return jobs.Failed(
            error.status, error.reason, error.where, error.backend, in_attention=True, unreachable=unreachable
        )
    text, frames = str(error).strip(), traceback.extract_tb(error.__traceback__)
    in_attention = any(Path(frame.filename).is_relative_to(_ATTENTION) for frame in frames)
    if isinstance(error, RuinedWeightsError):
        return jobs.Failed("wrong", str(error), advice="NaNs are not timed", ruined_weights=True)
    if isinstance(error, WrongError):
        return jobs.Failed("wrong", str(error), in_attention=in_attention)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(words in text for words in _OUT_OF_MEMORY):
        cause = ". ".join(text.partition("\n")[0].split(". ")[:2]) or "out of memory"
        return jobs.Failed("oom", cause, advice="Lower data.batch_size, or set train.checkpointing")
    if "connectFullMesh" in text:
        advice = "The ranks also talk over Gloo: set GLOO_SOCKET_IFNAME to the interface that joins the nodes"
        return jobs.Failed("crashed", _first_lines(error), advice=advice)
    if isinstance(error, torch._dynamo.exc.TorchDynamoException | torch._dynamo.exc.FailOnRecompileLimitHit):
        # What wraps the compiler's error only says that there was one.
        cause, traced = _first_lines(getattr(error, "inner_exception", error)), getattr(error, "real_stack", None)
        where = calling_line(traceback.StackSummary(traced)) if traced else None
        return jobs.Failed("compile_failed", cause, where, in_attention=in_attention)
    lost = any(words in text for words in _LOST_ANOTHER_RANK)
    return jobs.Failed(
        "crashed", _first_lines(error), calling_line(frames), in_attention=in_attention, lost_another_rank=lost
    )


def _first_lines(error: BaseException) -> str:
    # Before it is cut, since the start of a secret is harder to find than the whole.
    lines = [line.strip() for line in redact_message(str(error)).strip().partition("\n\n")[0].splitlines()]
    return f"{type(error).__name__}: {' '.join(line for line in lines[:4] if not line.startswith(_ADVICE))}"[:400]
