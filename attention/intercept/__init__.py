"""Sends an unchanged model's calls to SDPA, FlexAttention, flash-attn, xformers and NATTEN through a router."""

from functools import cache

from attnbench.attention.intercept.flash_calls import redirect_flash_attn
from attnbench.attention.intercept.flex_calls import redirect_flex
from attnbench.attention.intercept.natten_calls import redirect_natten
from attnbench.attention.intercept.sdpa_calls import redirect_sdpa
from attnbench.attention.intercept.xformers_calls import redirect_xformers


@cache
def install() -> None:
    """Call this before the model's file is run, since `from … import` keeps what it finds."""
    redirect_sdpa()
    redirect_flash_attn()
    redirect_xformers()
    redirect_flex()
    redirect_natten()
