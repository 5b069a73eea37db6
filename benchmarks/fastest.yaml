# The reference models at their fastest, to compare with peers.py. nanoGPT's figure is without clipping, so these are.
train: {clip: 0}
measure: {trials: 3}
on_cpu:
  model: {preset: tiny}
  data: {batch_size: 2, seq_len: 64}
  attention: sdpa
  compile: eager

parts:
  gpt2:
    model: {name: gpt2, preset: small}
    data: {batch_size: 16, seq_len: 1024}
    sweep:
      compile: [reduce-overhead, {mode: reduce-overhead, options: {combo_kernels: true}}]
  t5:
    model: {name: t5, preset: base}
    data: {batch_size: 4, seq_len: 4096}
    attention: fused_bias
    compile: inductor
