"""Lightning's strategies, for the processes that train one cell together."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecision

from attnbench.config.schema import CellConfig
from attnbench.data.batch import Batch
from attnbench.loop.precision import PRECISIONS
from attnbench.processes.launchers import Rank


class Trainable(Protocol):
    """What the loop needs of a model. `ModelWorkload` says what each of these is."""

    config: CellConfig
    device: torch.device

    @property
    def module(self) -> nn.Module: ...
    @property
    def entry(self) -> Callable[..., Any]: ...
    def blocks(self) -> Sequence[nn.Module]: ...
    def own_optimizers(self) -> Any: ...

    def has_unused_weights(self) -> bool: ...
    def arguments(self, batch: Batch) -> dict[str, Any]: ...
    def before_step(self, step: int) -> None: ...
    def output(self, arguments: dict[str, Any]) -> Any: ...
    def loss(self, arguments: dict[str, Any]) -> Tensor: ...
    def loss_in(self, output: Any) -> Tensor: ...


def trainer_options(rank: Rank, workload: Trainable) -> dict[str, Any]:
    config, device = workload.config, workload.device
    first = (device.index or 0) - rank.local
    options: dict[str, Any] = {
        "accelerator": device.type,
        "devices": list(range(first, first + config.devices)) if device.type == "cuda" else config.devices,
        "num_nodes": rank.count // config.devices,
        "plugins": [_environment(rank)],
    }
    if config.strategy == "fsdp":
        kinds: Any = {type(block) for block in workload.blocks()}
        options["strategy"] = FSDPStrategy(auto_wrap_policy=kinds, mixed_precision=fsdp_precision(config.precision))
    elif rank.count > 1:
        unused = workload.has_unused_weights() if config.train.unused_weights is None else config.train.unused_weights
        shares_buffers = isinstance(workload.module, LightningModule)  # as under Lightning's own defaults
        options["strategy"] = DDPStrategy(
            gradient_as_bucket_view=True, broadcast_buffers=shares_buffers, find_unused_parameters=unused
        )
    return options


def fsdp_precision(precision: str) -> MixedPrecision:
    """Lightning's FSDP precision, but without casting buffers, which would round RoPE's frequencies."""
    dtype = PRECISIONS[precision].compute
    return MixedPrecision(param_dtype=dtype, reduce_dtype=dtype, buffer_dtype=None)


def _environment(rank: Rank) -> Any:
    if rank.launcher == "torchrun":
        return TorchElasticEnvironment()
    if rank.launcher == "slurm":
        return SLURMEnvironment(auto_requeue=False)
    # With LOCAL_RANK set, Lightning starts no processes of its own. Nor does it take a Slurm job's tasks for ranks.
    os.environ.update(LOCAL_RANK=str(rank.local), NODE_RANK="0", GROUP_RANK="0", MASTER_ADDR="127.0.0.1")
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    if rank.port:
        os.environ["MASTER_PORT"] = str(rank.port)
    return LightningEnvironment()
