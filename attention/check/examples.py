"""Small problems that cover every feature, for `attnbench backends --check` and the tests."""

from dataclasses import replace

import torch
from torch import Tensor

from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Buckets, Neighborhood, Pattern, any_score_mod
from attnbench.attention.problem import Problem

# Awkward on purpose: no multiple of a tile, empty and one-token documents, a row that is all padding.
_FIXED = Lengths.fixed(2, 197)
_PADDED = Lengths.padded([197, 1, 0, 130], 197)
_PACKED = Lengths.packed([[97, 1, 0, 164, 38], [5, 270], []], 300)
_CAUSAL = Pattern(causal=True)
_LINEAR = Pattern(score="linear")
_CAUSAL_LINEAR = Pattern(score="linear", causal=True)
_T5 = Pattern(bias=Buckets(), scale=1.0)


def _stripes(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return ((q_idx - kv_idx) % (2 + b + h) == 0) & (q_idx - kv_idx < 130)


def _grid(*axes: tuple[int, ...], causal: tuple[bool, ...] = ()) -> tuple[Pattern, Lengths]:
    neighborhood = Neighborhood(*axes, causal=causal)  # type: ignore[misc,arg-type]
    return Pattern(neighborhood=neighborhood), Lengths.fixed(2, neighborhood.tokens)


EXAMPLES: dict[str, tuple[Pattern, Lengths]] = {
    "full": (Pattern(), _FIXED),
    "causal": (_CAUSAL, _FIXED),
    "scaled": (Pattern(causal=True, scale=0.3), _FIXED),
    "window": (Pattern(window=33), _FIXED),
    "causal window": (Pattern(causal=True, window=70), _FIXED),
    "grouped": (_CAUSAL, _FIXED),
    "dropout": (Pattern(causal=True, dropout=0.1), _FIXED),
    "cross": (Pattern(), Lengths.fixed(2, 97, 150)),
    "causal cross": (_CAUSAL, Lengths.fixed(2, 97, 150)),
    "padded keys": (Pattern(), replace(Lengths.fixed(3, 5, 150), key_lengths=(150, 1, 97))),
    "one query, padded keys": (Pattern(), replace(Lengths.fixed(3, 1, 150), key_lengths=(150, 1, 97))),
    "padded": (Pattern(), _PADDED),
    "causal padded": (_CAUSAL, _PADDED),
    "packed": (Pattern(), _PACKED),
    "causal packed": (_CAUSAL, _PACKED),
    "grouped window packed": (Pattern(causal=True, window=70), _PACKED),
    "bias": (_T5, _FIXED),
    "bias padded": (_T5, _PADDED),
    "bias packed": (_T5, _PACKED),
    "dense bias": (Pattern(bias="dense"), _FIXED),
    "additive mask": (Pattern(bias="constant"), _FIXED),
    "mask": (Pattern(masked=True), _FIXED),
    "softcap": (Pattern(causal=True, softcap=50.0), _FIXED),
    "grouped softcap packed": (Pattern(causal=True, window=70, softcap=5.0), _PACKED),
    "sinks": (Pattern(causal=True, sinks=True), _FIXED),
    "grouped sinks packed": (Pattern(causal=True, window=70, sinks=True), _PACKED),
    "alibi": (Pattern(causal=True, alibi=True), _FIXED),
    "own slopes padded": (Pattern(alibi="given"), _PADDED),
    "prefix packed": (Pattern(prefix=20), _PACKED),
    "chunk": (Pattern(causal=True, chunk=48), _FIXED),
    "chunk packed": (Pattern(causal=True, chunk=48), _PACKED),
    "mask_mod": (Pattern(mask_mod=_stripes), _FIXED),
    "mask_mod packed": (Pattern(causal=True, mask_mod=_stripes), _PACKED),
    "score_mod": (Pattern(causal=True, score_mod=any_score_mod), _FIXED),
    "neighborhood 1D": _grid((197,), (32,), (3,), causal=(True,)),
    "neighborhood 2D": _grid((14, 19), (5, 6), (1, 1), (2, 3)),
    "neighborhood 3D": _grid((5, 8, 11), (3, 4, 5), (1, 1, 2), causal=(True, False, False)),
    "linear": (_LINEAR, _FIXED),
    "linear padded": (_LINEAR, _PADDED),
    "linear packed": (_LINEAR, _PACKED),
    "causal linear": (_CAUSAL_LINEAR, _FIXED),
    "causal linear padded": (_CAUSAL_LINEAR, _PADDED),
    "causal linear packed": (_CAUSAL_LINEAR, _PACKED),
}


def example(name: str, dtype: torch.dtype, device: torch.device) -> tuple[Problem, Lengths]:
    pattern, lengths = EXAMPLES[name]
    problem = Problem(pattern, 4, 4, 64, 64, dtype, device, lengths.batching, cross=bool(lengths.key_width))
    problem = replace(problem, padded_keys=bool(lengths.key_lengths))
    return replace(problem, kv_heads=2) if name.startswith("grouped") else problem, lengths
