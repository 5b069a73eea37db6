"""Sends an unchanged model's calls to SDPA, FlexAttention, flash-attn, xformers and NATTEN through a router."""

from functools import cache, partial

from attnbench.attention.after_import import after_import
from attnbench.attention.intercept import flash_calls, natten_calls, xformers_calls
from attnbench.attention.intercept.dispatch import replace_functions
from attnbench.attention.intercept.flex_calls import redirect_flex
from attnbench.attention.intercept.sdpa_calls import redirect_sdpa


@cache
def install() -> None:
    """Call this before the model's file is run, since `from … import` keeps what it finds."""
    redirect_sdpa()
    redirect_flex()
    for library in (flash_calls, xformers_calls, natten_calls):
        for name, routes in library.BY_MODULE.items():
            after_import(name, partial(replace_functions, routes))
