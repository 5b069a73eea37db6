# What schema 2 added: options, a mix, `best`, `env`, and an own model with `as_is`.
device: cpu
data: {batch_size: 2}
measure: {trials: 3, seconds: 0.01, min_steps: 2}
parts:
  gpt2:
    model: {name: gpt2, preset: tiny, layers: 1}
    data: {seq_len: 32}
    env: {OMP_NUM_THREADS: 1}
    sweep:
      attention: [sdpa, {default: naive, causal: sdpa_math}, flash_attn]
      add: [{attention: sdpa, compile: aot_eager}]
  video:
    model: {name: video, preset: tiny, layers: 1}
    pass: forward
    attention: flex
    options: {kv_tile: [2, 4, 4]}
  own:
    model: train.py:Model
    data: {seq_len: 16}
    sweep:
      attention: [as_is, naive]
