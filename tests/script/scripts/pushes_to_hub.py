"""transformers' Trainer, which pushes every checkpoint to the hub that HF_ENDPOINT names."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--save_steps", type=int, default=20)
flags = parser.parse_args()

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (256, 24))]
arguments = TrainingArguments(
    "tiny-llama",
    per_device_train_batch_size=4,
    max_steps=flags.steps,
    save_steps=flags.save_steps,
    save_total_limit=1,
    push_to_hub=True,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.push_to_hub()
print(f"trained {trainer.state.global_step} steps: {model.push_to_hub('tiny-llama-final')}")
