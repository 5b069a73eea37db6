# Is `best` faster than any one backend, where two kinds of call have different winners?
model: {name: "two_kinds.py:Model"}
data: {name: text, batch_size: 4, seq_len: 4096}
sweep:
  attention: [flex, xformers, best]

on_cpu:
  model.args: {heads: 2, layers: 2}
  data: {batch_size: 2, seq_len: 128}
  sweep: {attention: [sdpa, best]}
