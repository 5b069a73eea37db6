"""Video files in a folder, with one sub-folder for each class."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from attnbench.attention.lengths import Lengths
from attnbench.config.data import class_folders
from attnbench.data.batch import Batch, Split
from attnbench.data.clips import clip_size
from attnbench.data.files import visible_files
from attnbench.errors import InputError
from attnbench.models.settings import VideoSettings

_VIDEOS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".gif")
_HELD_OUT = 10  # every tenth clip of a class, from its last
_THREADS = 8


class ClipFolder:
    """Each pass takes the clips in a new order. The next batch is decoded while this one trains."""

    def __init__(self, path: Path, model: VideoSettings, rows: int, seed: int, split: Split | None) -> None:
        if not find_spec("av"):
            raise InputError("reading clips needs PyAV: pip install av", key="data.name")
        folders = class_folders(path)
        if not 2 <= len(folders) <= model.classes:
            raise InputError(
                f"{path} has {len(folders)} sub-folders, and needs one for each of {model.classes} classes",
                key="data.path",
            )
        self.clips: list[tuple[Path, int]] = []
        for label, folder in enumerate(folders):
            files = [file for file in visible_files(folder) if file.suffix.lower() in _VIDEOS]
            if len(files) < (2 if split else 1):
                raise InputError(
                    f"{folder} has {len(files)} video files; training and validation each need one", key="data.path"
                )
            held_out = set(files[::-_HELD_OUT])
            self.clips += [
                (file, label) for file in files if not split or (file in held_out) == (split == "validation")
            ]
        self.size, self.seed, self.lengths = clip_size(model), seed, Lengths.fixed(rows, math.prod(model.grid))
        self._pool, self._order = ThreadPoolExecutor(_THREADS), lru_cache(maxsize=2)(self._shuffled)
        self._ahead: dict[int, list[tuple[Future[NDArray[np.uint8]], int]]] = {}
        self._latest = -1

    def _shuffled(self, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.clips))

    def _start(self, index: int) -> list[tuple[Future[NDArray[np.uint8]], int]]:
        rows = len(self.lengths.rows)
        places = (divmod(number, len(self.clips)) for number in range(index * rows, (index + 1) * rows))
        chosen = [self.clips[self._order(epoch)[place]] for epoch, place in places]
        return [(self._pool.submit(decode, file, *self.size), label) for file, label in chosen]

    def __getitem__(self, index: int) -> Batch:
        rows = self._ahead.get(index) or self._start(index)
        following, self._latest = index + max(1, index - self._latest), index
        self._ahead = {following: self._start(following)}
        clips = torch.from_numpy(np.stack([clip.result() for clip, _ in rows]))
        return Batch({"clips": clips, "labels": torch.tensor([label for _, label in rows])}, self.lengths)


def decode(file: Path, frames: int, height: int, width: int) -> NDArray[np.uint8]:
    """Frames spread evenly over the whole clip, each stretched to the size."""
    import av

    try:
        with av.open(str(file)) as container:
            pictures = [frame.reformat(width, height, "rgb24") for frame in container.decode(video=0)]
        chosen = np.linspace(0, len(pictures) - 1, frames).round().astype(int)
        return np.stack([pictures[number].to_ndarray() for number in chosen], dtype=np.uint8)
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"cannot decode {file}: {getattr(error, 'strerror', 'it has no frames')}") from error
