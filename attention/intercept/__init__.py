"""Sends an unchanged model's calls to SDPA and to flash-attn through a router, for as long as the process lives."""

from attnbench.attention.intercept.flash_calls import redirect_flash_attn
from attnbench.attention.intercept.sdpa_calls import redirect_sdpa


def install() -> None:
    """Call this before the model's file is run, since `from … import` keeps what it finds."""
    redirect_sdpa()
    redirect_flash_attn()
