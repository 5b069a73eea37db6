"""Makes the cells that a search adds to a script's, and says which of them are worth making."""

from pathlib import Path
from typing import Any

from attnbench.attention.catalog import BUILT_IN
from attnbench.config.identity import cell_id
from attnbench.config.schema import CellConfig
from attnbench.processes.messages import Recorded
from attnbench.results.record import Cell, Phase
from attnbench.results.statistics import TIE

BF16 = {"precision": "bf16-mixed"}


def with_change(leader: Cell, change: dict[str, Any], config_folder: Path) -> Cell:
    settings = leader.config.model_dump(mode="json")
    settings |= {key: settings.get(key, {}) | x if isinstance(x, dict) else x for key, x in change.items()}
    config = CellConfig.model_validate(settings)
    return Cell(
        id=cell_id(config, config_folder),
        group=leader.group,
        baseline=leader.baseline,
        config=config,
        part=leader.part,
        by_default=True,
        builds_on=leader.id,
    )


def may_gain_in_bf16(recorded: Recorded) -> bool:
    return recorded.habits.precision == "32-true" and not recorded.habits.why_no_model and recorded.bf16_is_quicker


def backends_in_bf16(cells: list[Cell], recorded: Recorded, config_folder: Path) -> list[Cell]:
    """The flash kernels take no fp32, so a search also times each backend on the script's calls in bf16."""
    as_is = next((cell for cell in cells if cell.search_is_due), None)
    if not as_is or not may_gain_in_bf16(recorded):
        return []
    names = dict.fromkeys([*(cell.config.attention_name for cell in cells if not cell.builds_on), *BUILT_IN])
    return [with_change(as_is, BF16 | {"attention": name}, config_folder) for name in names]


def may_gain_by_matmuls(row: Cell) -> bool:
    """In place of its pointwise convolutions. In fp32, cuDNN uses TF32 for those, and a matmul would not."""
    if not row.habits or row.habits.device != "cuda" or not row.habits.has_pointwise_convolutions:
        return False
    return row.config.compile.enabled and (row.habits.precision != "32-true" or row.lowers_precision)


def reads_masks(row: Cell) -> bool:
    """Its backend takes no mask tensor, and reading one on the host breaks the graph in each layer."""
    return row.config.compile.enabled and "mask as pattern" in row.remarks


def breaks_more(row: Cell, leader: Cell) -> bool:
    return bool(row.compile and leader.compile and row.compile.graph_breaks > leader.compile.graph_breaks)


def saves_gpu_time(row: Cell, leader: Cell, phase: Phase) -> bool:
    """Whether its kernels in that phase save more than a tie. They scatter far less than one trial does."""
    if not (row.status == "ok" and row.profile and leader.profile and leader.profile.launches and leader.metrics):
        return False
    return leader.profile.phases_ms.get(phase, 0) - row.profile.phases_ms.get(phase, 0) > TIE * leader.metrics.step_ms
