"""What attnbench asks of a script's processes, and what they answer. Free of torch."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.results.record import Compile, Record, Status, Trial
from attnbench.workers.messages import Profiled

GATE = "gate"
NO_OPTIMIZER = (
    "no torch.optim.Optimizer made a step, and that is how attnbench tells where a step ends. "
    "Update the weights in the `step` of a subclass of it"
)


def environment_for(orders: dict[str, Any], inherited: dict[str, str]) -> dict[str, str]:
    """The variables by which attnbench gets into each Python that a command starts."""
    paths = [str(Path(__file__).with_name("boot")), inherited.get("PYTHONPATH", os.environ.get("PYTHONPATH"))]
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "ATTNBENCH_ORDERS": json.dumps(orders)}


class Turn(Record):
    """One cell's part in a round."""

    id: str
    config: CellConfig
    round: int
    profile: bool
    trace: Path | None


class RoundOrders(Record):
    turns: list[Turn]
    measure: MeasureSettings
    plugins: tuple[str, ...]
    recording: Path
    # In a wave, it first compiles its turns in this order, says AtGate, and sleeps until the file GATE is made.
    ahead: list[str] | None = None


class Recorded(Record):
    kind: Literal["recorded"] = "recorded"
    torch: str
    gpus: list[str]  # the UUID of each rank's, or none on CPU
    distributed: bool  # even with one rank
    gpu_bytes: int  # the most that it has held, with CUDA's context
    tuned_compile: bool  # with autotuning or CUDA graphs


class AtGate(Record):
    kind: Literal["at gate"] = "at gate"


class Began(Record):
    """From here on, the script computes with this cell's backend."""

    kind: Literal["began"] = "began"
    id: str


class Timed(Record):
    """A cell's window, once the steps after it have proved what ran, and the check has passed again."""

    kind: Literal["timed"] = "timed"
    id: str
    trial: Trial
    compile: Compile | None
    profiled: Profiled | None
    is_last: bool  # of this start; any backends that were to follow need a new one


class Raised(Record):
    kind: Literal["raised"] = "raised"
    status: Status
    reason: str
    in_attention: bool  # or else the script may have failed for a reason of its own


class Ended(Record):
    """A process that imported torch has come to its end by itself."""

    kind: Literal["ended"] = "ended"
    steps: int
    backward_passes: int


class Stopped(Record):
    """The run cannot go on. guard.py writes this without pydantic."""

    kind: Literal["stopped"] = "stopped"
    reason: str


Event = Recorded | AtGate | Began | Timed | Raised | Ended | Stopped
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
