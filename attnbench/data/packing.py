"""Finds two neighbouring documents in a batch that someone else has packed.

A batch says that its documents are apart in one of three ways, here for documents of three and two tokens:

    position_ids     0 1 2 0 1
    attention_mask   1 1 1 2 2     or `document_ids`
    cu_seq_lens      0 3 5

Documents that are only strung together, as nanoGPT's are, have none of them, and are meant to see each other.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

_POSITIONS = ("position_ids", "positions", "pos_ids", "input_pos", "pos")
_NUMBERS = ("attention_mask", "document_ids", "doc_ids", "seq_idx")
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens", "cu_seqlens_q")
MARKS = frozenset((*_POSITIONS, *_NUMBERS, *_OFFSETS))
_LATEST_FIRST_POSITION = 2  # RoBERTa's. Positions that go back to a later one are answers that share a prompt

Rows = list[list[range]]  # the places of each row's documents


class Neighbours(NamedTuple):
    tokens: str  # the name of the input that holds them, as ids or as vectors
    shape: tuple[int, ...]  # of its places: rows and width, or only a width
    row: int
    first: range
    second: range
    sign: str  # what says that they are apart, as a clause


def neighbours_in(inputs: Mapping[str, Any]) -> Neighbours | None:
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.ndim and not x.is_nested}
    if not (name := _name_of_the_tokens(tensors)):
        return None
    tokens = tensors[name]
    shape = tuple(tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape)
    if len(shape) not in (1, 2) or not tokens.numel():
        return None
    tokens = tokens.reshape(-1, shape[-1], *tokens.shape[len(shape) :])
    marks = {name: x.cpu() for name, x in tensors.items() if name in MARKS}
    mask = marks.get("attention_mask")
    mask = mask.reshape(tokens.shape[:2]) if mask is not None and mask.shape == shape else None
    for sign, rows in _readings(marks, tokens):
        for row, places in enumerate(rows):
            real = [x for x in places if not _is_padding(x, tokens[row], None if mask is None else mask[row])]
            if len(real) > 1:
                return Neighbours(name, shape, row, real[0], real[1], sign)
    return None


def _name_of_the_tokens(tensors: dict[str, Tensor]) -> str | None:
    others = (name for name in tensors if name not in MARKS and name not in ("labels", "targets"))
    return next((name for name in ("input_ids", "inputs_embeds", *others) if name in tensors), None)


def _is_padding(places: range, tokens: Tensor, mask: Tensor | None) -> bool:
    """Padding often has positions of its own. Without a mask, it is known by being one token over and over."""
    own = slice(places.start, places.stop)
    is_masked = mask is not None and not mask.is_floating_point() and not mask[own].any()
    return is_masked or bool((tokens[own] == tokens[places.start]).all())


def _readings(marks: dict[str, Tensor], tokens: Tensor) -> Iterator[tuple[str, Rows]]:
    rows, width = tokens.shape[:2]
    whole = {name: x for name, x in marks.items() if not x.is_floating_point() and x.dtype != torch.bool}
    for name, x in whole.items():
        if name in _POSITIONS and (positions := _one_axis(x, rows, width)) is not None:
            found = [_by_positions(row) for row in positions]
            # The columns of an image or a video start again too, at even distances, and their tokens are vectors.
            if not tokens.is_floating_point() or len({len(each) for row in found for each in row}) > 1:
                yield f"the positions in `{name}` start again within a row", found
        elif name in _NUMBERS and x.shape in ((rows, width), (width,)):
            yield f"`{name}` numbers the documents of a row", [_by_numbers(row, name) for row in x.expand(rows, width)]
        elif name in _OFFSETS and x.ndim == 1 and (rows == 1 or x[-1] == rows * width):
            yield f"`{name}` says where documents end", _by_offsets(x.tolist(), rows, width)


def _one_axis(positions: Tensor, rows: int, width: int) -> Tensor | None:
    """Positions with several axes tell of documents only where all axes agree, as for Qwen-VL's text."""
    if positions.ndim == 3 and positions.shape[1:] == (rows, width) and (positions == positions[0]).all():
        positions = positions[0]
    return positions.expand(rows, width) if positions.shape in ((rows, width), (1, width), (width,)) else None


def _split(is_new: Tensor) -> list[range]:
    """`is_new` says of each place but the first whether something begins there."""
    borders = [0, *(is_new.nonzero()[:, 0] + 1).tolist(), len(is_new) + 1]
    return [range(start, stop) for start, stop in pairwise(borders)]


def _by_positions(positions: Tensor) -> list[range]:
    runs = [run for run in _split(positions.diff() <= 0) if len(run) > 1]
    starts = {int(positions[run.start]) for run in runs[1:]}  # the first may go on from the row before
    return runs if len(starts) == 1 and starts.pop() <= _LATEST_FIRST_POSITION else []


def _by_numbers(numbers: Tensor, name: str) -> list[range]:
    least = 1 if name == "attention_mask" else 0
    runs = [run for run in _split(numbers.diff() != 0) if numbers[run.start] >= least]
    # A number that comes again is a kind of token, or a plain mask with a hole in it.
    return runs if len({int(numbers[run.start]) for run in runs}) == len(runs) else []


def _by_offsets(offsets: list[int], rows: int, width: int) -> Rows:
    found: Rows = [[] for _ in range(rows)]
    for start, stop in pairwise(offsets):
        row, place = divmod(start, width)
        if 0 <= row < rows and 0 < stop - start <= width - place:
            found[row].append(range(place, place + stop - start))
    return found
