import torch

from attnbench.attention.layout.order import upload
from attnbench.data.clips import ClipBatches
from attnbench.models.settings import VideoSettings

MOVES = ((0, 2), (0, -2), (2, 0), (-2, 0))


def test_each_frame_is_the_one_before_it_moved_as_the_label_says(device):
    batch = ClipBatches(VideoSettings.model_validate({"preset": "tiny"}), 16, 0, device)[1].tensors
    assert set(batch["labels"].tolist()) == {0, 1, 2, 3}
    assert upload(batch["clips"], device).is_contiguous()
    for clip, label in zip(batch["clips"], batch["labels"], strict=True):
        inside = (..., slice(2, -2), slice(2, -2), slice(None))
        fits = [torch.equal(clip[1:].roll(move, (1, 2))[inside], clip[:-1][inside]) for move in MOVES]
        assert fits == [label == index for index in range(4)]
