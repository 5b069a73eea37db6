# A 7 × 7 × 11 neighborhood in a 12 × 20 × 30 grid, against dense attention over all of it.
model: {name: video, preset: base, layers: 4}
data: {batch_size: 4}
sweep:
  attention: [natten, natten_cutlass, natten_hopper, flex, flex_flash, sdpa, xformers, naive]
  compile: [eager, inductor]
  add:
    - {model.kernel_size: full, attention: sdpa}
baseline: {model.kernel_size: full, attention: sdpa, compile: eager}

on_cpu:
  model: {preset: tiny, layers: 2}
  data: {batch_size: 2}
  compile: eager
