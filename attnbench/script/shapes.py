"""The sizes of a script's steps, by which its rows are given the same work."""

from typing import Any

import torch

from attnbench.nested import tensors_in


def shapes_in(value: Any) -> list[torch.Size]:
    return [x.shape for x in tensors_in(value) if not x.is_nested]
