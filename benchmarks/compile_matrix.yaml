# Every backend under each of the four models, as one graph and with CUDA graphs. Rows that do not apply are refused.
model: {name: gpt2, preset: small, layers: 2}
data: {batch_size: 2}
measure: {trials: 1, seconds: 0.1}
sweep:
  model.name: [gpt2, t5, video, performer]
  attention: all
  compile: [{mode: inductor, fullgraph: true}, reduce-overhead]

on_cpu:
  model: {preset: tiny}
  attention: naive
  compile: {mode: aot_eager, fullgraph: true}
