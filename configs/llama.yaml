# transformers' Llama with 1.0B parameters, on packed documents: the varlen kernels, flex and masked SDPA.
model:
  name: hf
  id: llama
  args:
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    vocab_size: 32000
    tie_word_embeddings: true
data: {name: text, batch_size: 1, seq_len: 8192, batching: packed}
sweep:
  attention: [sdpa, flex, flex_flash, flash_attn, flash_attn_3, flash_attn_4, torch_varlen, nested, xformers]

on_cpu:
  model.args:
    hidden_size: 128
    intermediate_size: 256
    num_hidden_layers: 2
    num_attention_heads: 2
    num_key_value_heads: 1
    vocab_size: 256
  data: {seq_len: 1024}
  sweep:
    attention: [sdpa, sdpa_math, naive]
