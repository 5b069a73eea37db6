# transformers' Gemma 2 with 1.0B parameters: a soft cap in every layer, and a window in every other one.
model:
  name: hf
  id: gemma2
  args: {num_hidden_layers: 12, vocab_size: 32000}
data: {name: text, batch_size: 1, seq_len: 8192}
sweep:
  attention: [as_is, flex, flex_flash, flash_attn, flash_attn_3, flash_attn_4, best]
  add: [{attention: as_is, model.args.attn_implementation: flex_attention}]

on_cpu:
  model.args:
    hidden_size: 128
    intermediate_size: 256
    num_hidden_layers: 2
    num_attention_heads: 2
    num_key_value_heads: 1
    head_dim: 64
    sliding_window: 128
    vocab_size: 256
  data: {seq_len: 512}
  sweep:
    attention: [as_is, naive]
    add: [{attention: as_is, model.args.attn_implementation: eager}]
