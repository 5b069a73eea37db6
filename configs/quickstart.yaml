# A first ranking in a few minutes, on a GPU with 6 GiB or on a CPU.
model: {name: gpt2, preset: small, layers: 6}
data: {name: text, batch_size: 4, seq_len: 1024}
sweep:
  attention: [sdpa, sdpa_flash, sdpa_efficient, naive, flash_attn, flash_attn_3, flash_attn_4, xformers]

on_cpu:
  model: {preset: tiny, layers: 1}
  data: {batch_size: 1, seq_len: 2048}
  measure: {min_steps: 5}
  sweep:
    attention: [sdpa, sdpa_math, naive, flash_attn]
