"""Generated clips whose class is their motion: no single frame gives it away."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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
    """A window that slides over one large texture. It is cut on the device, so that no row waits for its data."""

    def __init__(self, model: VideoSettings, batch_size: int, seed: int, device: torch.device) -> None:
        if model.classes < len(_DIRECTIONS):
            raise InputError(f"generated clips have {len(_DIRECTIONS)}", key="model.classes")
        self.frames, self.height, self.width = clip_size(model)
        self.travel = self.frames * _PIXELS_A_FRAME
        self.seed, self.lengths = seed, Lengths.fixed(batch_size, math.prod(model.grid))
        margin = 2 * self.travel + _SPARE
        self.texture = torch.from_numpy(_blurred_noise(self.height + margin, self.width + margin)).to(device)

    def __getitem__(self, index: int) -> Batch:
        rows, labels, clips = len(self.lengths.rows), [], []
        for row in range(rows):
            random = np.random.default_rng([self.seed, index * rows + row])
            labels.append(int(random.integers(len(_DIRECTIONS))))
            top, left = (self.travel + random.integers(_SPARE, size=2)).tolist()
            clips.append(self._clip(top, left, *_DIRECTIONS[labels[-1]]))
        return Batch({"clips": torch.stack(clips), "labels": torch.tensor(labels)}, self.lengths)

    def _clip(self, top: int, left: int, down: int, right: int) -> Tensor:
        line, pixel, _ = strides = self.texture.stride()
        first, step = top * line + left * pixel, _PIXELS_A_FRAME * (down * line + right * pixel)
        # A stride cannot be negative, so a clip that moves up or left is read from its last frame and turned round.
        start = min(first, first + (self.frames - 1) * step)
        clip = self.texture.as_strided((self.frames, self.height, self.width, 3), (abs(step), *strides), start)
        return clip if step > 0 else clip.flip(0)


def _blurred_noise(height: int, width: int) -> NDArray[np.uint8]:
    noise = np.random.default_rng(0).standard_normal((height, width, 3))
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))[..., None]
    spectrum = np.fft.rfft2(noise, axes=(0, 1)) * np.exp(-2 * (np.pi * _BLUR * frequencies) ** 2)
    smooth = np.fft.irfft2(spectrum, (height, width), axes=(0, 1))
    return np.ascontiguousarray((127.5 + 60 * smooth / smooth.std()).clip(0, 255), dtype=np.uint8)
