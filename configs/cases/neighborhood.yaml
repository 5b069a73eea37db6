# Does neighborhood attention speed up the backward pass, and training? Against flash attention over everything.
data: {batch_size: 4}
on_cpu:
  data: {batch_size: 1}

parts:
  3d:
    op: {heads: 12, head_dim: 64, grid: [12, 20, 30], kernel_size: [7, 7, 11]}
    sweep:
      attention: [natten_hopper, natten_cutlass, flex, flex_flash]
      pass: [forward, backward]
      add:
        - {op.kernel_size: full, attention: flash_attn}
        - {op.kernel_size: full, attention: flash_attn_4}
        - {op.kernel_size: full, attention: sdpa}
    baseline: {op.kernel_size: full, attention: flash_attn}
    on_cpu:
      op: {heads: 2, grid: [4, 6, 8], kernel_size: [3, 3, 5]}
      sweep: {attention: [sdpa], add: [{op.kernel_size: full}]}
      baseline: {attention: sdpa}
  1d:
    op: {heads: 12, head_dim: 64, grid: [7200], kernel_size: [1441]}
    sweep:
      attention: [natten_hopper, natten_cutlass, flex, flex_flash]
      pass: [forward, backward]
      add: [{op.kernel_size: full, attention: flash_attn}]
    baseline: {op.kernel_size: full, attention: flash_attn}
    on_cpu:
      op: {heads: 2, grid: [192], kernel_size: [39]}
      sweep: {attention: [sdpa], pass: [backward], add: [{op.kernel_size: full}]}
      baseline: {attention: sdpa}
  model:
    model: {name: video, preset: base, layers: 4}
    sweep:
      attention: [natten_hopper, natten_cutlass, flex_flash]
      add:
        - {model.grid: [7200], model.kernel_size: [1441], attention: natten_hopper}
        - {model.kernel_size: full, attention: flash_attn}
        - {model.kernel_size: full, attention: flash_attn_4}
    baseline: {model.grid: [12, 20, 30], model.kernel_size: full, attention: flash_attn}
    on_cpu:
      model: {preset: tiny, layers: 1}
      sweep: {attention: [sdpa], add: [{model.kernel_size: full}]}
      baseline: {model.grid: [4, 6, 8], attention: sdpa}
