"""All that crosses between the main process and a child. Free of torch."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from attnbench.attention.catalog import Option
from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.processes.launchers import Rank
from attnbench.results.record import (
    Causes,
    Check,
    CodeEvent,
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


@dataclass(frozen=True)
class Workplace:
    device: str
    plugins: tuple[str, ...] = ()
    cache: Path | None = None  # the run's; each cell has a compile cache in it
    backends: tuple[str, ...] = ()  # all that are known there


class Task(StrEnum):
    """What a child can do, as MODULE:FUNCTION. That takes the job and the connection, and returns the answer."""

    PROBE = "verify.backends:probe"
    REPORT_BACKEND = "verify.backends:report_backend"
    DATA = "workloads.set_up:try_data"
    REFUSAL = "workloads.set_up:try_backend"
    WEIGHTS = "fit.weights:try_start"
    SIZE = "timing.sizing:peak_bytes"
    PEAK_FLOPS = "timing.trial:find_peak_flops"
    PREPARE = "verify.prepare:prepare"
    LOAD_BACKEND = "script.check:try_loading"
    PREPARE_SCRIPT = "script.check:prepare"
    TIME_KINDS = "timing.kinds:time_a_models_kinds"
    TIME_SCRIPTS_KINDS = "script.check:time_a_scripts_kinds"
    TUNE_AGAIN = "verify.prepare:tune_again"
    TRIAL = "timing.trial:run_trial"
    FIT = "fit.train:train"


@dataclass(frozen=True)
class Job:
    task: Task
    workplace: Workplace


@dataclass(frozen=True)
class BackendsJob(Job):
    names: tuple[str, ...] = ()  # the backends that it is about
    check: bool = False


@dataclass(frozen=True)
class CellJob(Job):
    id: str
    config: CellConfig


@dataclass(frozen=True)
class ScriptJob(CellJob):
    recording: Path  # the folder of what the script's first start recorded


@dataclass(frozen=True)
class CandidateJob(CellJob):
    candidate: str  # a backend that `best` might choose
    recording: Path | None
    in_company: bool
    fastest: Path  # a file of the candidates', with each kind's least time that has passed the check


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


@dataclass(frozen=True)
class Probed:
    environment: Environment
    precision: str
    backends: list[str]
    options: dict[str, dict[str, Option]]  # those of each backend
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
    footprint: Footprint | None  # an estimate
    tuned: bool  # whether it chose among kernels by timing them
    rivals: dict[str, list[str]]
    causes: Causes
    generated_code: bool = False  # Inductor's cache lacked one of its graphs
    not_swapped: list[CodeEvent] = field(default_factory=list)
    left_out: str | None = None
    call_to_write: str | None = None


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
    memory: Memory | None = None  # on CPU, where only the profiler sees it
    note: str | None = None  # why a part of the profile is missing


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    trial: Trial
    notes: list[str]


@dataclass(frozen=True)
class Failed:
    status: Status
    reason: str
    killed: bool = False  # by SIGKILL, as when the system is out of memory
    unreachable: bool = False  # no backend can get this model's attention, so it can only run as it is
    bad_input: "BadInput | None" = None

    def __post_init__(self) -> None:
        # An error can hold a file's name that is not UTF-8, which no JSON can store.
        object.__setattr__(self, "reason", self.reason.encode(errors="backslashreplace").decode())


@dataclass(frozen=True)
class BadInput:
    message: str
    key: str | None
