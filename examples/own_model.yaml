model: {name: "own_model.py:build", args: {width: 512, layers: 6}}
data: {name: "own_model.py:batches", batch_size: 8, seq_len: 2048}
sweep:
  attention: [sdpa, sdpa_flash, sdpa_efficient, flash_attn, naive]

on_cpu:
  model.args: {width: 128, layers: 2}
  data: {batch_size: 2, seq_len: 512}
  sweep:
    attention: [sdpa, naive]
