"""Sends an unchanged model's calls to SDPA and to flash-attn through a router, for as long as the process lives."""

from attnbench.attention.redirect.flash_attn import redirect_flash_attn
from attnbench.attention.redirect.sdpa import redirect_sdpa


def install() -> None:
    """Before the model's file is run, since `from … import` keeps what it finds."""
    redirect_sdpa()
    redirect_flash_attn()
