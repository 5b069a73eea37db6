"""What a cell's calls say about its speed, and which other backends could take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attnbench.attention.backend import Backend, require_one_launch
from attnbench.attention.flops import score_pairs
from attnbench.attention.problem import Call, seems_swapped
from attnbench.attention.registry import known_backends
from attnbench.results.record import Causes

_FAILED_LAUNCH = ("invalid configuration", "invalid argument", "65535", "mha_graph.execute")  # the last is cuDNN's


def causes_of(backend: Backend, calls: list[Call]) -> Causes:
    fused = [other for other in known_backends() if other.name != backend.name and _is_fused_for(other, calls)]
    masked = [call for call in calls if _computes_hidden_pairs(backend, call)]
    slow_paths = slow_paths_of(backend, calls)
    slow_kernels = set(backend.kernels or ()) if slow_paths else set()
    return Causes(
        slow_paths=slow_paths,
        unfused_because=_strided(calls),
        visible_share=_visible_share(masked) if masked else None,
        fused=[other.name for other in fused if slow_kernels.isdisjoint(other.kernels or ())],
        without_mask=[other.name for other in fused if not any(_computes_hidden_pairs(other, x) for x in masked)],
        **_of_the_model(calls),
    )


def slow_paths_of(backend: Backend, calls: list[Call]) -> list[str]:
    return list(dict.fromkeys(path for call in calls for path in backend.slow_paths(call.problem)))


def causes_of_own_calls(calls: list[Call]) -> Causes:
    """Find the causes for `as_is`. Its kernel is not known, so one that gets a mask is taken to compute every pair."""
    masked = [call for call in calls if call.visible_share is not None]
    as_written = dict.fromkeys(cause for call in calls for cause in call.unfused_because)
    return Causes(
        slow_paths=list(dict.fromkeys(path for call in calls for path in call.slow_as_written)),
        unfused_because=[*as_written, *_strided(calls)],
        visible_share=_visible_share(masked) if masked else None,
        **_of_the_model(calls),
    )


def _of_the_model(calls: list[Call]) -> dict[str, Any]:
    """The fields of `Causes` that no backend changes."""
    sizes = ((call.problem.heads, call.lengths.width) for call in calls)
    return {
        "swapped_axes": next(((heads, tokens) for heads, tokens in sizes if seems_swapped(heads, tokens)), None),
        "linear": any("linear" in call.problem.features for call in calls),
        "own_cu_seqlens": any(call.bounds == "cu_seqlens" for call in calls),
    }


def _strided(calls: list[Call]) -> list[str]:
    is_strided = any(strides[-1] != 1 for call in calls for strides in call.strides)
    return ["the last dimension of q, k or v is not contiguous"] if is_strided else []


def _is_fused_for(backend: Backend, calls: list[Call]) -> bool:
    if not calls or not backend.is_installed() or all(family.fallback for family in backend.kernels or ()):
        return False
    for problem in dict.fromkeys(call.problem for call in calls):
        if backend.limits.refuse_anywhere(problem) or backend.limits.refuse_here(problem):
            return False
        # Importing every library to ask it would cost each cell seconds, so for those the limits must do.
        if (not backend.library and backend.refuse(problem)) or backend.slow_paths(problem):
            return False
    return True


def _computes_hidden_pairs(backend: Backend, call: Call) -> bool:
    if call.visible_share is not None:
        return not backend.takes_block_masks
    return call.problem.needs_mask and backend.builds_dense_mask(call.problem)


def _visible_share(calls: list[Call]) -> float:
    visible = whole = 0.0
    for call in calls:
        pairs = call.count * call.lengths.slots * call.lengths.keys
        allowed = call.count * score_pairs(call.problem.pattern, call.lengths, device=call.problem.device)
        visible += allowed if call.visible_share is None else min(allowed, pairs * call.visible_share)
        whole += pairs
    return visible / whole


@contextmanager
def size_limits_as_refusals(backend: Backend, calls: list[Call]) -> Iterator[None]:
    """A launch that is too large says only that its configuration is invalid. Which kernels have a limit changes."""
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in _FAILED_LAUNCH):
            for call in calls:
                require_one_launch(backend.name, call.lengths)
        raise
