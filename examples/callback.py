"""attnbench in your own training script: one call picks the backend, and a callback reports the throughput."""

import lightning
import torch
import transformers
from torch import Tensor

import attnbench


class Llama(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=256, use_cache=False))

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch, labels=batch["input_ids"]).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> list[dict[str, float]]:
    model = Llama()
    attnbench.use(model, "sdpa")

    rows = [{"input_ids": torch.randint(256, (128,))} for _ in range(120)]
    throughput = attnbench.Throughput(every=10, warmup=10)
    trainer = lightning.Trainer(
        max_epochs=1, devices=1, callbacks=[throughput], logger=False, enable_checkpointing=False
    )
    trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=4))
    return throughput.history


if __name__ == "__main__":
    print(*main(), sep="\n")
