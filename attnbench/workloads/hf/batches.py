"""Our data under the names and conventions of transformers."""

import torch

from attnbench.attention.layout.masks import real_tokens
from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch
from attnbench.models.fast.loss import IGNORE

_TARGET_SHARE = 4  # as in T5's span corruption, the decoder gets about a quarter of the encoder's length
_IMAGE_BATCHES = 4


def for_text(batch: Batch, task: str) -> Batch:
    ours, lengths = batch.tensors, batch.lengths
    ids = ours["input_ids"]
    labels = torch.full_like(ids, IGNORE)
    if task == "masked_lm":
        labels.scatter_reduce_(1, ours["masked"], ours["labels"], "amax")
    elif task == "causal_lm":
        labels[:, 1:] = ours["labels"][:, :-1]  # the model shifts them back
    else:
        labels = ids.where(real_tokens(lengths), IGNORE)[:, : max(1, lengths.width // _TARGET_SHARE)].contiguous()
    tensors = {"input_ids": ids, "labels": labels}
    if lengths.batching == "padded":
        tensors["attention_mask"] = real_tokens(lengths).long()
    elif lengths.batching == "packed":
        tensors["position_ids"] = ours["positions"]
    return Batch(tensors, lengths)


class Images:
    """Noise, drawn once: drawing it for each step would take longer than the step."""

    def __init__(self, shape: tuple[int, ...], classes: int, tokens: int, seed: int, pin: bool) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.pixels = torch.randn(_IMAGE_BATCHES, *shape, generator=generator, pin_memory=pin)
        self.labels = torch.randint(classes, (_IMAGE_BATCHES, shape[0]), generator=generator)
        self.lengths = Lengths.fixed(shape[0], tokens)

    def __getitem__(self, index: int) -> Batch:
        index %= _IMAGE_BATCHES
        return Batch({"pixel_values": self.pixels[index], "labels": self.labels[index]}, self.lengths)
