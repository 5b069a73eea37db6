# transformers' gpt-oss with 1.0B parameters: trained sinks, a window of 128 in every other layer, and experts.
model:
  name: hf
  id: gpt_oss
  args: {num_hidden_layers: 4, num_local_experts: 7, vocab_size: 32000}
data: {name: text, batch_size: 1, seq_len: 8192}
# Autocast leaves the experts in fp32, where they take most of the step. precision=bf16-true avoids that.
# As it is, this model holds all its scores, in each layer.
train: {checkpointing: true}
sweep:
  attention: [as_is, flex, flash_attn_3, flash_attn_4, best]
  add: [{attention: as_is, model.args.attn_implementation: flex_attention}]

on_cpu:
  model.args:
    hidden_size: 128
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 2
    num_key_value_heads: 1
    num_local_experts: 4
    num_experts_per_tok: 2
    vocab_size: 256
  data: {seq_len: 512}
  sweep:
    attention: [as_is, naive]
    add: []
