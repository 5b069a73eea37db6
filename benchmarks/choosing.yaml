# The operator on each pattern, forward and backward, on short rows and on long ones. The batches keep an H200 busy.
# flex_flash runs FlashAttention 4's kernels, so it is a row only where flash_attn_4 does not take the pattern.
op: {heads: 8, head_dim: 128, causal: true}
measure: {trials: 3}
sweep:
  attention: [sdpa, flex, flash_attn_3, flash_attn_4]
  data: [{batch_size: 128, seq_len: 1k}, {batch_size: 6, seq_len: 8k}]

parts:
  causal:
    sweep: {attention: [sdpa, flex, flash_attn, flash_attn_3, flash_attn_4]}
  bidirectional:
    op: {causal: false}
    sweep:
      attention: [sdpa, flash_attn_3, flash_attn_4]
      data: [{batch_size: 96, seq_len: 1k}, {batch_size: 3, seq_len: 8k}]
  grouped:
    op: {kv_heads: 2}
    sweep: {attention: [sdpa, flash_attn_3, flash_attn_4]}
  window:
    op: {window: 512, heads: 12}
    sweep: {data: [{batch_size: 128, seq_len: 1k}, {batch_size: 14, seq_len: 8k}]}
  packed:
    op: {heads: 12}
    data: {batching: packed, lengths: {min: 128, max: 1024}}
    sweep: {data: [{batch_size: 128, seq_len: 1k}, {batch_size: 14, seq_len: 8k}]}
  softcap:
    op: {softcap: 50}
    sweep: {attention: [flex, flash_attn_3, flash_attn_4]}
  sinks:
    op: {sinks: true}
    sweep: {attention: [flex, flash_attn_3, flash_attn_4]}
  alibi:
    op: {alibi: true}
    sweep: {attention: [sdpa, flex, flex_flash]}
  prefix:
    op: {prefix: 256}
    sweep: {attention: [sdpa, flex, flex_flash]}
  t5_bias:
    op: {causal: false, bias: t5, head_dim: 64}
    sweep:
      attention: [sdpa, flex, fused_bias]
      data: [{batch_size: 96, seq_len: 1k}, {batch_size: 2, seq_len: 8k}]

on_cpu:
  op: {heads: 2, head_dim: 16}
  sweep:
    attention: [sdpa, naive]
    data: [{batch_size: 1, seq_len: 1k}, {batch_size: 1, seq_len: 2k}]
