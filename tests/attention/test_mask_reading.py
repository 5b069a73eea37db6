"""A mask that is recognised is exactly the pattern that it is taken for."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.attention import Pattern, register, registry
from attnbench.attention.backend import PLANNING, UnavailableError, attend, planning_for
from attnbench.attention.backends.flash_common import FLASH_FEATURES
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check.oracle import Visibility
from attnbench.attention.intercept.mask_reading import MaskReader, read_mask
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.tensor_masks import attend_with_tensor
from attnbench.attention.registry import get_backend
from tests.helpers import CPU

real_sdpa = torch._C._nn.scaled_dot_product_attention
examples = settings(max_examples=150, deadline=None)


@st.composite
def masks(draw):
    """[rows, 1, queries, keys], as models write them."""
    rows, width = draw(st.integers(1, 3)), draw(st.integers(2, 12))
    place, kind = torch.arange(width), draw(st.sampled_from(["whole", "packed", "right", "left", "both"]))
    causal = kind == "left" or draw(st.booleans())
    window = draw(st.none() | st.integers(1, width)) if kind != "right" else None
    seen = torch.ones(rows, width, width, dtype=torch.bool)
    sizes = torch.tensor(draw(st.lists(st.integers(1, width), min_size=rows, max_size=rows)))[:, None]
    if kind == "packed":
        documents = torch.tensor(draw(st.lists(st.booleans(), min_size=rows * width, max_size=rows * width)))
        documents = documents.view(rows, width).cumsum(1)
        seen &= documents[:, :, None] == documents[:, None]
    elif kind != "whole":
        real = place >= width - sizes if kind == "left" else place < sizes
        seen &= real[:, None] & (real[:, :, None] if kind == "both" else True)
    if window:
        seen &= (place - place[:, None]).abs() < window
    return (seen.tril() if causal else seen)[:, None]


def tensor_of(reading):
    """By the oracle's rules, which share no code with the reader."""
    lengths = reading.lengths
    seen = Visibility(Pattern(causal=reading.causal, window=reading.window), lengths, CPU)(slice(None), slice(None))
    seen = seen.expand(len(lengths.rows), -1, -1)
    return (seen if reading.blind is None else seen & ~reading.blind[..., None])[:, None]


def read(mask):
    return read_mask(mask, len(mask), *mask.shape[2:])


@examples
@given(masks(), st.sampled_from([None, float("-inf")]))
def test_a_reading_gives_the_tensor_that_it_was_read_from(mask, hidden):
    reading = read(mask if hidden is None else torch.zeros(mask.shape).masked_fill(~mask, hidden))
    assert torch.equal(tensor_of(reading), mask)


@examples
@given(masks(), st.integers(0, 10_000))
def test_a_mask_with_one_bit_changed_is_not_taken_for_it(mask, bit):
    changed = mask.clone()
    changed.view(-1)[bit % mask.numel()] ^= True
    reading = read(changed)
    assert reading is None or torch.equal(tensor_of(reading), changed)


@pytest.mark.parametrize(
    ("change", "recognised"),
    [
        (lambda mask: mask, True),
        (lambda mask: mask.clamp(min=-10_000).bfloat16(), True),
        (lambda mask: mask.expand(-1, 3, -1, -1).clone(), True),
        (lambda mask: mask.clamp(min=-30), False),
        (lambda mask: mask + 0.5 * torch.eye(6), False),
        (lambda mask: torch.cat([mask, mask.mT], dim=1), False),
        (lambda mask: mask.index_fill(2, torch.tensor([1]), torch.finfo().min), False),
    ],
    ids=["minimum", "BERT's", "equal heads", "a penalty", "a bias", "unequal heads", "a row that hides nothing"],
)
def test_an_additive_mask_must_only_hide(change, recognised):
    assert (read(change(torch.full((1, 1, 6, 6), torch.finfo().min).triu(1))) is not None) == recognised


def like_flash(q, k, v, plan):
    """A backend that takes every pattern and no mask."""
    assert plan.pattern.operands == ()
    return attend(q, k, v, plan.state)


@examples
@given(masks())
def test_a_backend_without_masks_computes_the_same_for_every_query(mask):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registered", {})
        register("flash", supports=FLASH_FEATURES)(like_flash)
        router = Router(get_backend("flash"))
    router.backend.prepare = lambda plan, *what: replace(plan, state=Naive().plan(*what))
    qkv = torch.randn(3, len(mask), mask.shape[2], 2, 4, dtype=torch.float64, requires_grad=True)
    ours = attend_with_tensor(router, *qkv, mask, Pattern())
    theirs = real_sdpa(*qkv.transpose(2, 3), mask).transpose(1, 2)
    gradient = torch.randn_like(theirs)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, qkv, gradient)] for x in (ours, theirs)))


def test_a_backend_with_masks_and_without_the_pattern_gets_the_tensor(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register("masks", supports={"mask"})(lambda q, k, v, plan: v * plan.mask.sum())
    q = torch.ones(1, 4, 1, 2)
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
    assert (attend_with_tensor(Router(get_backend("masks")), q, q, q, mask, Pattern()) == 10).all()


def test_layers_share_one_reading_until_the_mask_changes(device):
    reader, mask = MaskReader(read_mask), torch.ones(1, 1, 4, 4, dtype=torch.bool, device=device)
    assert [reader(mask[:, :, :, :4], 1, 4, 4).causal for _ in range(3)] == [False] * 3
    mask.tril_()
    assert (reader(mask, 1, 4, 4).causal, reader.readings) == (True, 2)


@pytest.mark.parametrize(("useful", "readings"), [(False, 8), (True, 20)])
def test_masks_that_stay_tensors_are_not_read_for_ever_and_reading_counts_as_planning(useful, readings):
    router, q = Router(get_backend("sdpa")), torch.randn(2, 4, 1, 8)
    for step in range(20):
        mask = (torch.arange(4) < torch.tensor([4, 4 if useful and not step else 2])[:, None])[:, None, None]
        before = PLANNING.seconds
        output = attend_with_tensor(router, q, q, q, mask, Pattern())
        torch.testing.assert_close(output, real_sdpa(*[q.transpose(1, 2)] * 3, mask).transpose(1, 2))
    assert (router.read_mask.readings, PLANNING.seconds > before) == (readings, useful)


def test_the_reader_copies_no_more_than_a_mask_holds_and_keeps_that_no_longer():
    reader, real = MaskReader(read_mask), torch.arange(64)[None, None, None] < 40
    assert reader(real.expand(1, 8, 64, 64), 1, 64, 64).lengths.key_lengths == (40,)
    assert [values.numel() for _, _, values, _ in reader._latest] == [64]
    del real
    assert not reader._latest


@pytest.mark.parametrize(("device", "threads"), [("cuda", 1), ("cpu", 3)])
def test_plans_for_a_gpu_wake_no_other_thread_and_the_script_gets_its_threads_back(device, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    with suppress(UnavailableError), planning_for(torch.device(device)):
        meanwhile = torch.get_num_threads()
        raise UnavailableError("unsupported", "a refusal")
    assert (meanwhile, torch.get_num_threads()) == (threads, 3)
