# The operator on each pattern, forward and backward, at three lengths. Backends that do not apply are refused.
op: {heads: 16, head_dim: 128, causal: true}
data: {tokens_per_batch: 32k}
measure: {seconds: 0.5}
sweep:
  attention: [sdpa, flex, flex_flash, flash_attn, flash_attn_3, flash_attn_4]
  data.seq_len: [1k, 4k, 16k]

parts:
  causal: {}
  bidirectional: {op: {causal: false}}
  grouped: {op: {kv_heads: 4}}
  window: {op: {window: 512}}
  packed: {data: {batching: packed, lengths: {distribution: lognormal}}}
  softcap: {op: {softcap: 50}}
  sinks: {op: {sinks: true}}
  alibi: {op: {alibi: true}}
  t5_bias:
    op: {causal: false, bias: t5, head_dim: 64}
    sweep: {attention: [sdpa, flex, fused_bias]}

on_cpu:
  op: {heads: 4, head_dim: 16}
  data: {tokens_per_batch: 1k}
  sweep:
    attention: [sdpa, naive]
    data.seq_len: [128, 256, 1k]
