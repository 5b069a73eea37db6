"""All that crosses between the main process and a child. Free of torch."""

from dataclasses import dataclass
from pathlib import Path

from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.results.record import (
    Check,
    Compile,
    Copy,
    Environment,
    Fit,
    Footprint,
    Memory,
    Profile,
    Remark,
    Status,
    Trial,
)
from attnbench.workers.launchers import Rank


@dataclass(frozen=True)
class Workplace:
    device: str
    plugins: tuple[str, ...] = ()
    cache: Path | None = None  # the run's; each cell has a compile cache in it


@dataclass(frozen=True)
class Job:
    workplace: Workplace


@dataclass(frozen=True)
class ProbeJob(Job):
    """Answered with Probed."""


@dataclass(frozen=True)
class BackendJob(Job):
    """Answered with BackendReport."""

    name: str
    check: bool


@dataclass(frozen=True)
class CellJob(Job):
    id: str
    config: CellConfig


@dataclass(frozen=True)
class DataJob(CellJob):
    """Reads the data once, so that its errors come before any work."""


@dataclass(frozen=True)
class StartJob(CellJob):
    """Loads the weights that `fit` starts from, so that their errors come before any work. Answered with notes."""


@dataclass(frozen=True)
class PeakJob(CellJob):
    """Answered with a Peak."""


@dataclass(frozen=True)
class RefusalJob(CellJob):
    """Fails if the backend cannot run the cell."""


@dataclass(frozen=True)
class SizeJob(CellJob):
    """Answered with the peak bytes of a few steps."""


@dataclass(frozen=True)
class PrepareJob(CellJob):
    """Checks and compiles. Answered with Prepared."""


@dataclass(frozen=True)
class TrainingJob(CellJob):
    rank: Rank | None  # None until a cell with several devices is given its processes


@dataclass(frozen=True)
class FitJob(TrainingJob):
    """Answered with a Fit now and then, and at last with Fitted. Any message to it means: checkpoint and stop."""

    folder: Path


@dataclass(frozen=True)
class TrialJob(TrainingJob):
    """Answered with Built and then AtGate, each of which waits to be released; then a Trial and perhaps Profiled."""

    measure: MeasureSettings
    round: int
    profile: bool
    trace: Path | None


@dataclass(frozen=True)
class Envelope:
    job: Job
    directory: Path
    log: Path


@dataclass(frozen=True)
class Probed:
    environment: Environment
    precision: str
    backends: list[str]
    gpus: list[str]  # the UUIDs, from the chosen one on


@dataclass(frozen=True)
class BackendReport:
    summary: str
    features: list[str]
    status: Status
    detail: str


@dataclass(frozen=True)
class Prepared:
    check: Check
    compile: Compile | None
    copies: list[Copy]
    remarks: list[Remark]
    notes: list[str]
    batch: str | None
    footprint: Footprint  # an estimate


@dataclass(frozen=True)
class Built:
    """Idle, until memory has room for its first steps."""


@dataclass(frozen=True)
class AtGate:
    """Started up and idle, until the device is free for this trial alone."""

    footprint: Footprint


@dataclass(frozen=True)
class Profiled:
    kernels: list[str]
    family: str | None
    profile: Profile
    cuda_graphs: bool
    memory: Memory | None  # on CPU, where only the profiler sees it


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    trial: Trial
    notes: list[str]


@dataclass(frozen=True)
class Failed:
    status: Status
    reason: str


@dataclass(frozen=True)
class BadInput:
    message: str
