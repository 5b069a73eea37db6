# T5's encoder with its trained relative-position bias, which the flash kernels cannot train.
# With rope in its place they can, and that is another group.
model: {name: t5, preset: small}
data: {name: text, batch_size: 8, seq_len: 2048}
sweep:
  attention: [sdpa, sdpa_efficient, sdpa_math, flex, xformers, fused_bias, naive]
  compile: [eager, inductor]
  add:
    - {model.position: rope, attention: flash_attn}
    - {model.position: rope, attention: flash_attn_3}
    - {model.position: rope, attention: flash_attn_4}
baseline: {attention: sdpa, compile: eager, model.position: bias}

on_cpu:
  model: {preset: tiny}
  data: {batch_size: 2, seq_len: 256}
  compile: eager
