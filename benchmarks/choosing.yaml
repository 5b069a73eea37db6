# The operator on each pattern, forward and backward, on short rows and on long ones. The batches keep an H200 busy.
op: {heads: 16, head_dim: 128, causal: true}
measure: {seconds: 0.5, trials: 3}
sweep:
  attention: [sdpa, flex, flex_flash, flash_attn_3, flash_attn_4]
  data: [{batch_size: 64, seq_len: 1k}, {batch_size: 4, seq_len: 8k}]

parts:
  causal: {}
  bidirectional: {op: {causal: false}}
  grouped: {op: {kv_heads: 4}}
  window: {op: {window: 512, heads: 32}}
  packed: {op: {heads: 32}, data: {batching: packed, lengths: {distribution: lognormal}}}
  softcap: {op: {softcap: 50}}
  sinks: {op: {sinks: true}}
  alibi: {op: {alibi: true}}
  t5_bias:
    op: {causal: false, bias: t5, head_dim: 64}
    sweep: {attention: [sdpa, flex, fused_bias]}

on_cpu:
  op: {head_dim: 16}
  sweep:
    attention: [sdpa, naive]
    data: [{batch_size: 2, seq_len: 64}, {batch_size: 1, seq_len: 256}]
