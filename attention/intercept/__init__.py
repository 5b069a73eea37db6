"""Sends an unchanged model's calls to PyTorch's attention, flash-attn, xformers and NATTEN through a router."""

from functools import cache, partial

from attnbench.attention.after_import import after_import
from attnbench.attention.intercept import flash_calls, kernel_builds, natten_calls, varlen_calls, xformers_calls
from attnbench.attention.intercept.dispatch import replace_functions
from attnbench.attention.intercept.flex_calls import redirect_flex
from attnbench.attention.intercept.sdpa_calls import redirect_sdpa


@cache
def install() -> None:
    """Call this before the model's file is run, since `from … import` keeps what it finds."""
    redirect_sdpa()
    redirect_flex()
    for library in (varlen_calls, flash_calls, xformers_calls, natten_calls):
        for module, names in library.BY_MODULE.items():
            after_import(module, partial(replace_functions, names, library.route_for))
    after_import("kernels", kernel_builds.watch)
