# Do nested tensors beat padding? 64 rows of up to 512 tokens, with 32 heads of 128.
data: {batch_size: 64, seq_len: 512, batching: padded}
precision: 16-mixed
sweep:
  attention: [sdpa, nested, flash_attn_3, flash_attn_4]
on_cpu:
  data: {batch_size: 4, seq_len: 64}
  precision: 32-true
  sweep: {attention: [sdpa, nested]}

parts:
  one_query:
    op: {heads: 32, head_dim: 128, q_len: 1}
    pass: forward
    data: {lengths: {min: 102}}  # 40% padding
    on_cpu:
      op: {heads: 2, head_dim: 32}
      data: {lengths: {min: 13}}
  training:
    model: {name: t5, layers: 2, heads: 32, head_dim: 128, width: 4096, position: none}
    sweep:
      data.lengths: [{min: 102}, {max: 204}]  # 40 and 80% padding
    on_cpu:
      model: {preset: tiny, layers: 1, heads: 2, head_dim: 32, width: 64}
      sweep:
        data.lengths: [{min: 13}, {max: 25}]
