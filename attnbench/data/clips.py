"""Generated clips whose class is their motion: no single frame gives it away."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch
from attnbench.errors import InputError
from attnbench.models.settings import VideoSettings

_DIRECTIONS = ((0, 1), (0, -1), (1, 0), (-1, 0))
_PIXELS_A_FRAME = 2
_SPARE = 256  # pixels of room for the random start
_BLUR = 2.0  # pixels


def clip_size(model: VideoSettings) -> tuple[int, ...]:
    """Frames, height and width."""
    return tuple(tokens * pixels for tokens, pixels in zip((1, 1, *model.grid)[-3:], model.tubelet, strict=True))


class ClipBatches:
    """A window that slides over one large texture."""

    def __init__(self, model: VideoSettings, batch_size: int, seed: int) -> None:
        if model.classes < len(_DIRECTIONS):
            raise InputError(f"model.classes: generated clips have {len(_DIRECTIONS)}")
        self.frames, self.height, self.width = clip_size(model)
        self.travel = self.frames * _PIXELS_A_FRAME
        self.seed, self.lengths = seed, Lengths.fixed(batch_size, math.prod(model.grid))
        margin = 2 * self.travel + _SPARE
        self.texture = _blurred_noise(self.height + margin, self.width + margin)

    def __getitem__(self, index: int) -> Batch:
        rows = len(self.lengths.rows)
        labels, clips = np.empty(rows, np.int64), np.empty((rows, self.frames, self.height, self.width, 3), np.uint8)
        for row, clip in enumerate(clips):
            random = np.random.default_rng([self.seed, index * rows + row])
            label = labels[row] = random.integers(len(_DIRECTIONS))
            start = self.travel + random.integers(_SPARE, size=2)
            for frame in range(self.frames):
                top, left = start + np.array(_DIRECTIONS[label]) * frame * _PIXELS_A_FRAME
                clip[frame] = self.texture[top : top + self.height, left : left + self.width]
        return Batch({"clips": torch.from_numpy(clips), "labels": torch.from_numpy(labels)}, self.lengths)


def _blurred_noise(height: int, width: int) -> NDArray[np.uint8]:
    noise = np.random.default_rng(0).standard_normal((height, width, 3))
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))[..., None]
    spectrum = np.fft.rfft2(noise, axes=(0, 1)) * np.exp(-2 * (np.pi * _BLUR * frequencies) ** 2)
    smooth = np.fft.irfft2(spectrum, (height, width), axes=(0, 1))
    return np.ascontiguousarray((127.5 + 60 * smooth / smooth.std()).clip(0, 255), dtype=np.uint8)
