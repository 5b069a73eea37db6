"""A model written for flash-attn, which need not be installed."""

import itertools

import torch
from flash_attn import flash_attn_func, flash_attn_varlen_qkvpacked_func
from torch import nn


class Flash(nn.Module):
    def __init__(self, softcap=0.0):
        super().__init__()
        self.qkv, self.softcap = nn.Linear(8, 384), softcap

    def forward(self, signals, cu_seqlens):
        qkv = self.qkv(signals).unflatten(-1, (3, 2, 64))
        dense = flash_attn_func(*qkv[None].unbind(2), causal=True, window_size=(7, 0), softcap=self.softcap)
        return (dense[0] * flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, 60, causal=True)).mean()


def documents():
    for first in itertools.cycle(range(5, 50, 3)):
        yield {"signals": torch.randn(60, 8), "cu_seqlens": torch.tensor([0, first, 55, 60], dtype=torch.int32)}
