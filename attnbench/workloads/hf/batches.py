"""Our data under the names and conventions of transformers."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.layout.masks import real_tokens
from attnbench.attention.lengths import Lengths
from attnbench.config.data import DataSettings
from attnbench.data.batch import Batch, Rotation
from attnbench.errors import InputError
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


def images(shape: tuple[int, ...], classes: int, tokens: int, seed: int, pin: bool) -> Rotation:
    """Noise, drawn once: drawing it for each step would take longer than the step."""
    generator, lengths = torch.Generator().manual_seed(seed), Lengths.fixed(shape[0], tokens)
    pixels = torch.randn(_IMAGE_BATCHES, *shape, generator=generator, pin_memory=pin)
    labels = torch.randint(classes, (_IMAGE_BATCHES, shape[0]), generator=generator)
    return Rotation([Batch({"pixel_values": pixels[n], "labels": labels[n]}, lengths) for n in range(_IMAGE_BATCHES)])


def _noise(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), pin_memory=device.type == "cuda")


class WithSpeech:
    """The text is the decoder's. The encoder gets noise, as long as its positions allow."""

    def __init__(self, config: Any, rows: int, seed: int, device: torch.device) -> None:
        if not hasattr(config, "num_mel_bins"):
            raise InputError(
                "only Whisper's kind of input is generated. Give data.name your own batches", key="model.task"
            )
        self.features = _noise((rows, config.num_mel_bins, 2 * config.max_source_positions), seed, device)

    def __call__(self, batch: Batch) -> Batch:
        labels = batch.tensors["input_ids"].where(real_tokens(batch.lengths), IGNORE)
        return Batch({"input_features": self.features, "labels": labels}, batch.lengths)


class WithImages:
    """Each row starts with one image of noise. Where the model takes any size, it fills up to a quarter of the row."""

    def __init__(self, model: Any, data: DataSettings, seed: int, device: torch.device) -> None:
        if data.batching != "fixed":
            raise InputError(
                "rows with generated images are whole. Give data.name your own batches", key="data.batching"
            )
        assert data.seq_len
        self.config, vision = model.config, model.config.vision_config
        self.parameters = inspect.signature(model.forward).parameters
        if "image_grid_thw" in self.parameters:
            merged = math.isqrt(max(1, data.seq_len // 4))
            side, self.tokens = merged * vision.spatial_merge_size, merged**2
            channels = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
            self.inputs = {
                "pixel_values": _noise((data.rows, side**2, channels), seed, device),
                "image_grid_thw": torch.tensor([[1, side, side]] * data.rows),
            }
        else:
            self.tokens = getattr(self.config, "mm_tokens_per_image", None) or getattr(
                self.config, "image_seq_length", 0
            )
            shape = (data.rows, vision.num_channels, vision.image_size, vision.image_size)
            self.inputs = {"pixel_values": _noise(shape, seed, device)}
        if not self.tokens:
            raise InputError("its images' tokens are not known. Give data.name your own batches", key="model.task")
        if self.tokens + 3 >= data.seq_len:
            raise InputError(f"an image takes {self.tokens} tokens, and the row needs text too", key="data.seq_len")

    def __call__(self, batch: Batch) -> Batch:
        tensors, image = for_text(batch, "causal_lm").tensors, self.config.image_token_id
        ids, labels = (tensors[name].where(tensors[name] != image, 0) for name in ("input_ids", "labels"))
        ids[:, 1 : 1 + self.tokens], labels[:, : 2 + self.tokens] = image, IGNORE
        marks = {
            name: (ids == image).long() for name in ("mm_token_type_ids", "token_type_ids") if name in self.parameters
        }
        return Batch({"input_ids": ids, "labels": labels, **marks, **self.inputs}, batch.lengths)
