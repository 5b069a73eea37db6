# Causal FAVOR+ attention against softmax.
model: {name: performer, preset: small}
data: {name: text, batch_size: 4, seq_len: 4096}
sweep:
  attention: [linear_chunked, fast_transformers, fla, fused_linear, naive]
  compile: [eager, inductor]
  add:
    - {model.feature_map: softmax, attention: sdpa}
baseline: {model.feature_map: softmax, attention: sdpa, compile: eager}

on_cpu:
  model: {preset: tiny}
  data: {batch_size: 2, seq_len: 512}
  compile: eager
