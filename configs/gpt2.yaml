# GPT-2 small on real text: nine backends, eager and compiled.
model: {name: gpt2, preset: small}
data: {name: text, batch_size: 16, seq_len: 1024}
sweep:
  attention: [sdpa, sdpa_flash, sdpa_efficient, flex, flex_flash, flash_attn, flash_attn_3, flash_attn_4, xformers]
  compile: [eager, inductor]
baseline: {attention: sdpa, compile: eager}

on_cpu:
  model: {preset: tiny}
  data: {batch_size: 2, seq_len: 512}
  compile: eager
