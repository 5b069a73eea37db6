"""The processes that train one cell together, on Lightning's strategies."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import distributed, nn

from attnbench.config.schema import CellConfig
from attnbench.workers.launchers import Rank

Value = TypeVar("Value")


class Ranks:
    """This process among them. With one process, nothing here communicates."""

    def __init__(self, rank: Rank | None = None) -> None:
        self.rank = rank or Rank()
        self.index, self.count = self.rank.index, self.rank.count

    def trainer_options(
        self, config: CellConfig, device: torch.device, blocks: Callable[[], Sequence[nn.Module]]
    ) -> dict[str, Any]:
        rank = self.rank
        first = (device.index or 0) - rank.local
        options: dict[str, Any] = {
            "accelerator": device.type,
            "devices": list(range(first, first + config.devices)) if device.type == "cuda" else config.devices,
            "num_nodes": self.count // config.devices,
            "plugins": [self._environment()],
        }
        if config.strategy == "fsdp":
            kinds: Any = {type(block) for block in blocks()}
            options["strategy"] = FSDPStrategy(auto_wrap_policy=kinds)
        elif self.count > 1:
            options["strategy"] = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)
        return options

    def _environment(self) -> Any:
        if self.rank.launcher == "torchrun":
            return TorchElasticEnvironment()
        if self.rank.launcher == "slurm":
            return SLURMEnvironment(auto_requeue=False)
        # With LOCAL_RANK set, Lightning starts no processes of its own. Nor does it take a Slurm job's tasks for ranks.
        os.environ.update(LOCAL_RANK=str(self.rank.local), NODE_RANK="0", GROUP_RANK="0", MASTER_ADDR="127.0.0.1")
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        if self.rank.port:
            os.environ["MASTER_PORT"] = str(self.rank.port)
        return LightningEnvironment()

    @cached_property
    def _on_host(self) -> Any:
        """A process group whose messages do not queue behind the GPU's work."""
        return distributed.new_group(backend="gloo")

    def gather(self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value, group=self._on_host)
        return values

    def highest(self, value: float) -> float:
        if self.count == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, group=self._on_host)
        return float(shared)
