"""NATTEN's fused neighborhood attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Kernels, Library, Limits, Plan, UnavailableError, repeat_kv, torch_cuda
from attnbench.attention.backends.natten_tiled import TiledAttention, launch_for
from attnbench.attention.bypass import unredirected
from attnbench.attention.catalog import Option
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

_LIBRARY = Library(
    "natten",
    "natten",
    "pip install natten==0.21.7+torch2130cu130 -f https://whl.natten.org",
    "The `missing` row names the wheel for your torch, and natten.org lists those that exist. "
    "It does not build for torch 2.14. "
    "From source it needs `--no-build-isolation`, and a GPU or `NATTEN_CUDA_ARCH`, or it has no kernels. "
    "`natten_hopper` calls those kernels directly, so it needs a 0.21 release from that one on.",
)
_BLACKWELL_KERNELS = Kernels("NATTEN blackwell", r"Sm100Fna")
_HOPPER_KERNELS = Kernels("NATTEN hopper", r"^(?!.*Sm100Fna).*(natten.*(Sm90|[Hh]opper)|cutlass::fna::)")
_CUTLASS_KERNELS = Kernels("NATTEN cutlass", r"\bfna\dd_")
_TILES = {
    "q_tile": Option(tuple, "The box of queries that the kernel takes at a time"),
    "kv_tile": Option(tuple, "That of keys and values"),
    "backward_q_tile": Option(tuple, "As `q_tile`, for the backward pass"),
    "backward_kv_tile": Option(tuple, "As `kv_tile`, for the backward pass"),
}
_FEATURES = {"cuda": {"neighborhood", "gqa"}}


class Natten(Backend):
    library = _LIBRARY

    def __init__(self, name: str, summary: str, kernel: str | None, limits: Limits, kernels: Sequence[Kernels]) -> None:
        self.name, self.summary, self.kernel, self.limits, self.kernels = name, summary, kernel, limits, kernels
        self.options = _TILES if kernel else {}  # tile shapes belong to one kernel

    @property
    def tiles(self) -> list[tuple[int, ...] | None]:
        """The shapes for queries and for keys, forward and then backward."""
        return [self.option(name) if self.kernel else None for name in _TILES]

    def install_command(self) -> str:
        command = super().install_command().replace("cu130", f"cu{torch_cuda()}")
        if torch.__version__ >= "2.14":  # whose headers need C++20, and NATTEN is built as C++17
            return f"pip install torch==2.13.0 && {command}"
        return command.replace("torch2130", "torch" + torch.__version__.partition("+")[0].replace(".", ""))

    def repair_advice(self) -> str:
        return f"Replace it: pip uninstall -y natten && {self.install_command()}"

    def load(self) -> None:
        super().load()
        import natten

        # It would quietly use FlexAttention.
        if not natten.HAS_LIBNATTEN:
            message = f"natten has no kernels for torch {torch.__version__}. {self.repair_advice()}"
            raise UnavailableError("broken", message)

    def check_tiles(self, problem: Problem) -> None:
        """Raise NATTEN's own ValueError if the kernel has no such tile shapes. A kernel that it picks has its own."""
        assert not self.kernel

    def refuse(self, problem: Problem) -> list[str]:
        try:
            self.check_tiles(problem)
        except ValueError as error:
            return [" ".join(str(error).split())]
        neighborhood = problem.pattern.neighborhood
        assert neighborhood
        reasons = []
        if min(neighborhood.kernel) < 2:
            reasons.append("its kernel must be at least 2 on every axis")
        if neighborhood.kernel == neighborhood.grid and (len(neighborhood.grid) == 1 or not any(neighborhood.causal)):
            reasons.append("it would hand a kernel that covers the grid to dense attention; use `kernel_size: full`")
        return reasons

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from natten import na1d, na2d, na3d

        neighborhood = plan.pattern.neighborhood
        assert neighborhood is not None  # torch 2.11 cannot trace its truth value
        tiles = self.tiles
        output: Tensor = unredirected((na1d, na2d, na3d)[len(neighborhood.grid) - 1])(
            *(x.unflatten(1, neighborhood.grid) for x in (q, k, v)),
            kernel_size=neighborhood.kernel,
            stride=neighborhood.stride,
            dilation=neighborhood.dilation,
            is_causal=neighborhood.causal,
            scale=plan.scale,
            backend=self.kernel,
            q_tile_shape=tiles[0],
            kv_tile_shape=tiles[1],
            backward_q_tile_shape=tiles[2],
            backward_kv_tile_shape=tiles[3],
        )
        return output.flatten(1, -3)


class Cutlass(Natten):
    def check_tiles(self, problem: Problem) -> None:
        from natten.backends.configs.cutlass import check_cutlass_fna_backward_config, check_cutlass_fna_forward_config

        assert problem.pattern.neighborhood
        check_cutlass_fna_forward_config(_sample(problem), problem.pattern.neighborhood.dilation, *self.tiles[:2])
        check_cutlass_fna_backward_config(_sample(problem), *self.tiles[2:])


class Blackwell(Natten):
    def check_tiles(self, problem: Problem) -> None:
        from natten.backends.configs import cutlass_blackwell

        cutlass_blackwell.check_cutlass_blackwell_fna_forward_config(_sample(problem), *self.tiles[:2])
        cutlass_blackwell.check_cutlass_blackwell_fna_backward_config(_sample(problem), *self.tiles[2:])


class Hopper(Natten):
    def refuse(self, problem: Problem) -> list[str]:
        if torch.cuda.get_device_capability(problem.device) != (9, 0):
            return ["it needs a Hopper card (H100, H200)"]
        if problem.qk_dim not in (32, 64, 128):
            return ["its head size must be 32, 64 or 128"]
        return super().refuse(problem)

    def check_tiles(self, problem: Problem) -> None:
        self._configuration(problem)

    def _configuration(self, problem: Problem) -> tuple[int, list[Any]]:
        """The kernel's schedule, and its four tile shapes."""
        from natten.backends.configs import cutlass_hopper

        tiles, sample = self.tiles, _sample(problem)
        forward, schedule = cutlass_hopper.check_cutlass_hopper_fna_forward_config(sample, *tiles[:2])
        backward = cutlass_hopper.check_cutlass_hopper_fna_backward_config(sample, *tiles[2:])
        return schedule.value, [*forward, *backward]

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        assert problem.pattern.neighborhood
        schedule, tiles = self._configuration(problem)
        launch = launch_for(problem.pattern.neighborhood, plan.scale, schedule, tiles, lengths, problem.device)
        return replace(plan, state=launch)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        k, v = repeat_kv(k, q.shape[2]), repeat_kv(v, q.shape[2])
        return TiledAttention.apply(q, k, v, plan.state)  # type: ignore[no-any-return,no-untyped-call]


def _sample(problem: Problem) -> Tensor:
    """NATTEN reads the number of axes, the head size, the dtype and the card off a tensor."""
    assert problem.pattern.neighborhood
    shape = (1, *problem.pattern.neighborhood.grid, problem.heads, max(problem.qk_dim, problem.v_dim))
    return torch.empty((), dtype=problem.dtype, device=problem.device).expand(shape)


_ANY_CARD = Limits(_FEATURES, only="neighborhood", head_dim_multiple=8)
_HOPPER = Limits(_FEATURES, only="neighborhood", half_on_cuda=True, equal_head_dims=True, capability=(9, 0))
_BLACKWELL = replace(_HOPPER, max_head_dim=128, head_dim_multiple=8, capability=(10, 0), newest_capability=(10, 3))

BACKENDS = [
    Natten(
        "natten",
        "the kernel that NATTEN picks by itself",
        None,
        _ANY_CARD,
        [_BLACKWELL_KERNELS, _HOPPER_KERNELS, _CUTLASS_KERNELS],
    ),
    Cutlass("natten_cutlass", "NATTEN's kernel for any card", "cutlass-fna", _ANY_CARD, [_CUTLASS_KERNELS]),
    Hopper("natten_hopper", "NATTEN's kernel for Hopper, with fewer copies", "hopper-fna", _HOPPER, [_HOPPER_KERNELS]),
    Blackwell(
        "natten_blackwell", "NATTEN's kernel for the B200 and B300", "blackwell-fna", _BLACKWELL, [_BLACKWELL_KERNELS]
    ),
]
