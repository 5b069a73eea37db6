"""A process's place among those that train one cell."""

import os
from dataclasses import dataclass
from typing import Literal

from attnbench.errors import InputError


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    local: int = 0  # on its node
    per_node: int = 1
    port: int | None = None  # where attnbench starts the ranks itself
    launcher: Literal["torchrun", "slurm"] | None = None


def launched_rank() -> Rank | None:
    """If torchrun or srun has started this command more than once."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env and int(env["WORLD_SIZE"]) > 1:
        numbers = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        index, count, local, per_node = numbers
        return Rank(index, count, local, per_node, launcher="torchrun")
    # A batch script has SLURM_NTASKS too, but only srun's tasks have a step.
    if int(env.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        count = int(env["SLURM_STEP_NUM_TASKS"])
        if "SLURM_NTASKS_PER_NODE" not in env:
            raise InputError("Lightning needs Slurm's --ntasks-per-node, with one task for each GPU, and not --ntasks")
        per_node = count // int(env["SLURM_STEP_NUM_NODES"])
        return Rank(int(env["SLURM_PROCID"]), count, int(env["SLURM_LOCALID"]), per_node, launcher="slurm")
    return None
