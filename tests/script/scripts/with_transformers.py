"""transformers' Trainer, with padded rows."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_key_value_heads=1, **sizes))
rows = [
    {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(24) < 18).long()}
    for ids in torch.randint(50, (256, 24))
]
arguments = TrainingArguments("out", per_device_train_batch_size=4, max_steps=100_000, use_cpu=True)
Trainer(model, arguments, train_dataset=rows).train()
