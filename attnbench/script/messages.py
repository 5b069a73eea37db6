"""What attnbench asks of a script's processes, and what they answer. Free of torch."""

from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.processes.messages import Profiled
from attnbench.results.record import Compile, Record, Status, Trial

NO_OPTIMIZER = (
    "no torch.optim.Optimizer made a step, and that is how attnbench tells where a step ends. "
    "Update the weights in the `step` of a subclass of it"
)


class Turn(Record):
    """One cell's part in a round."""

    id: str
    config: CellConfig
    round: int
    profile: bool
    trace: bool  # whether to leave its profile in the start's folder, as ID.json


class RoundOrders(Record):
    turns: list[Turn]
    measure: MeasureSettings
    plugins: tuple[str, ...]
    # In a wave, it first compiles its turns in this order, and then says AtGate.
    ahead: list[str] | None = None


class Recorded(Record):
    torch: str
    gpus: list[str]  # the UUID of each rank's, or none on CPU
    distributed: bool  # even with one rank
    gpu_bytes: int  # the most that it has held, with CUDA's context
    tuned_compile: bool  # with autotuning or CUDA graphs
    training_began: float  # its first attention call once it had an optimizer, in seconds since 1970


class AtGate(Record):
    """It has compiled its turns, and sleeps until it is sent anything."""


class Began(Record):
    """From here on, the script computes with this cell's backend."""

    id: str


class Timed(Record):
    """A cell's window, once the steps after it have proved what ran, and the check has passed again."""

    id: str
    trial: Trial
    compile: Compile | None
    profiled: Profiled | None
    is_last: bool  # of this start; any backends that were to follow need a new one


class Raised(Record):
    status: Status
    reason: str
    in_attention: bool  # or else the script may have failed for a reason of its own


class Ended(Record):
    """A process that imported torch has come to its end by itself."""

    steps: int
    backward_passes: int


Event = Recorded | AtGate | Began | Timed | Raised | Ended
