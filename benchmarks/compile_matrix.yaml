# Every backend under each of the four models, as one graph that CUDA graphs replay. Rows that do not apply are refused.
# The models are too small for their speeds to rank anything, so one short trial is enough.
model: {name: gpt2, preset: small, layers: 2}
data: {batch_size: 2}
compile: {mode: reduce-overhead, fullgraph: true}
measure: {trials: 1, seconds: 0.1, min_steps: 3}
sweep:
  model.name: [gpt2, t5, video, performer]
  attention: all

on_cpu:
  model: {preset: tiny}
  attention: naive
  compile: {mode: aot_eager, fullgraph: true}
