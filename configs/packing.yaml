# The same documents, padded or packed, in real tokens a second.
model: {name: gpt2, preset: small, layers: 6}
data: {name: text, batch_size: 16, seq_len: 2048}
sweep:
  attention: [sdpa, flex, flex_flash, flash_attn, flash_attn_3, flash_attn_4, torch_varlen, nested, xformers]
  compile: [eager, inductor]
  data.batching: [padded, packed]
baseline: {attention: sdpa, compile: eager, data.batching: padded}

on_cpu:
  model: {preset: tiny, layers: 2}
  data: {batch_size: 4, seq_len: 512}
  compile: eager
