"""Applies a cell's compile settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
import torch._inductor
from torch import nn

from attnbench.attention import compat
from attnbench.attention.intercept.written_out.in_graphs import CACHEABLE
from attnbench.config.schema import CompileSettings
from attnbench.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def compile_arguments(settings: CompileSettings) -> dict[str, Any]:
    arguments: dict[str, Any] = {"fullgraph": settings.fullgraph, "dynamic": settings.dynamic}
    if settings.mode == "aot_eager":
        return arguments | {"backend": "aot_eager"}
    if unknown := settings.options.keys() - set(torch._inductor.list_options()):
        raise InputError(f"Inductor {torch.__version__} has no option {unknown.pop()}", key="compile.options")
    # torch.compile takes a mode or options, not both.
    of_the_mode = torch._inductor.list_mode_options("default" if settings.mode == "inductor" else settings.mode)
    return arguments | {"options": of_the_mode | settings.options}


def compiled(function: Function, settings: CompileSettings) -> Function:
    return torch.compile(function, **compile_arguments(settings)) if settings.enabled else function  # type: ignore[return-value]


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """List the members of a foreign model's outermost ModuleLists and Sequentials."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return [x for member in module for x in (blocks_in(member) if type(member) is nn.ModuleList else [member])]
    return [block for child in module.children() for block in blocks_in(child)]


def allow_warm_starts() -> None:
    """Let the AOTAutograd cache hold graphs that it would pass over, each of which would be traced in every trial.

    That is safe only because a cell has a cache of its own, which a change to its code or its packages replaces.
    """
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    forced_kernel = [f"torch.nn.attention.{name}" for name in ("_sdpa_kernel", "_backend_from_string")]
    autocast = [f"torch.amp.autocast_mode.{name}" for name in ("_enter_autocast", "_exit_autocast")]
    cacheable = [*forced_kernel, *autocast, *CACHEABLE]
    torch._inductor.config.unsafe_marked_cacheable_functions = dict.fromkeys(cacheable, "1")


def key_the_cache_by_sdpa_kernels() -> None:
    """Add SDPA's enabled kernels to the compile cache's key, which lacks them although a model can switch them."""
    torch.compiler.config.cache_key_tag = " ".join(kernel.name for kernel in compat.enabled_sdpa_kernels())


def without_cuda_graphs(settings: CompileSettings) -> CompileSettings:
    if not settings.cuda_graphs:
        return settings
    return settings.model_copy(update={"options": settings.options | {"triton.cudagraphs": False}})


def follow_later_edits() -> Callable[[], None]:
    """Add guards that Dynamo leaves out, to what is compiled from now on. Return the function that ends this.

    Without them a graph runs on without a hook that is added later, and on torch 2.11 leaves thawed weights frozen.
    """
    before = compat.skipped_guards()
    compat.set_skipped_guards(on_hooks=False, on_weights=False)
    compat.guard_class_attributes()
    return partial(compat.set_skipped_guards, *before)


def many_graphs() -> AbstractContextManager[Any]:
    """Lift Dynamo's limit for our operator, which has a graph for each kind of call, and would then run eagerly."""
    return compat.dynamo_config.patch(recompile_limit=1024, accumulated_recompile_limit=1024)  # type: ignore[no-any-return]
