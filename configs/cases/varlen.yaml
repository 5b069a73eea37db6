# Is varlen slower than dense? Five documents in one row, with the document mask (packed) and without it (fixed).
op: {heads: 64, head_dim: 128}
data: {batch_size: 1, seq_len: 10000, lengths: [1000, 2520, 2520, 2520, 1440]}
precision: 16-mixed
plugins: [max_seqlen.py]
sweep:
  attention: [flash_attn, flash_attn_3, flash_attn_4, xformers, sdpa]
  data.batching: [fixed, packed]
  add:
    - {attention: max_seqlen_on_host, data.batching: packed}
    - {attention: max_seqlen_on_gpu, data.batching: packed}
baseline: {attention: flash_attn, data.batching: fixed}

on_cpu:
  op: {heads: 2, head_dim: 32}
  data: {seq_len: 500, lengths: [50, 126, 126, 126, 72]}
  precision: 32-true
  sweep: {attention: [sdpa, nested], add: []}
  baseline: {attention: sdpa}
