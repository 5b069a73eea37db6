# One cell of each kind of workload, and rows with and without a speed.
device: cpu
data: {batch_size: 2}
measure: {trials: 3, seconds: 0.01, min_steps: 2}
parts:
  gpt2:
    model: {name: gpt2, preset: tiny, layers: 1}
    data: {seq_len: 32, batching: packed, lengths: {distribution: lognormal, median: 8}}
    sweep:
      attention: [sdpa, naive, flash_attn]
      add: [{attention: sdpa, compile: aot_eager}]
  video:
    model: {name: video, preset: tiny, layers: 1}
    attention: flex
    options: {kv_tile: [2, 4, 4]}
  llama:
    model:
      name: hf
      id: llama
      args: {hidden_size: 32, intermediate_size: 32, num_hidden_layers: 1, num_attention_heads: 2, vocab_size: 64}
    data: {seq_len: 16}
  operator:
    op: {heads: 2, head_dim: 16, causal: true, window: 8}
    data: {seq_len: 32}
