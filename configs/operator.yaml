# Causal attention alone, forward and backward, at 16k tokens a batch.
op: {heads: 12, head_dim: 64, causal: true}
data: {tokens_per_batch: 16k}
sweep:
  attention: [sdpa, sdpa_flash, sdpa_efficient, flex, flash_attn, flash_attn_3, flash_attn_4]
  data.seq_len: [256, 2k, 16k]

on_cpu:
  op: {heads: 2}
  data: {tokens_per_batch: 1k}
  sweep:
    attention: [sdpa, naive]
    data.seq_len: [32, 1k]
