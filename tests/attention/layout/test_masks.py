"""The backends' masks and orders against the oracle's, which shares no code with them."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.attention import Lengths, Neighborhood, Pattern
from attnbench.attention.backend import Planner
from attnbench.attention.backends import varlen
from attnbench.attention.backends.flash_attn import FlashAttn
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check.examples import example
from attnbench.attention.check.oracle import Visibility
from attnbench.attention.flops import score_pairs
from attnbench.attention.layout.block_mask import BLOCK, block_mask, block_mask_of_tensor, tile_order
from attnbench.attention.layout.masks import dense_mask
from attnbench.attention.layout.order import Order
from tests.helpers import CPU

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@st.composite
def sequences(draw):
    width = draw(st.integers(1, 400))
    pattern = Pattern(causal=draw(st.booleans()), window=draw(st.none() | st.integers(1, 300)))
    batching = draw(st.sampled_from(["fixed", "padded", "packed"]))
    if batching == "fixed":
        return pattern, Lengths.fixed(2, width)
    most = 1 if batching == "padded" else 6
    cuts = draw(st.lists(st.lists(st.integers(0, width), max_size=most).map(sorted), min_size=1, max_size=3))
    rows = tuple(tuple(b - a for a, b in zip([0, *row], row, strict=False)) for row in cuts)
    return pattern, Lengths(rows, width, batching)


@st.composite
def grids(draw):
    axes, count = [], draw(st.integers(1, 3))
    for _ in range(count):
        size = draw(st.integers(1, (300, 25, 10)[count - 1]))
        kernel = draw(st.integers(1, size))
        axes.append(
            (size, kernel, draw(st.integers(1, size // kernel)), draw(st.integers(1, kernel)), draw(st.booleans()))
        )
    neighborhood = Neighborhood(*zip(*axes, strict=True))
    return Pattern(neighborhood=neighborhood), Lengths.fixed(2, neighborhood.tokens)


def truth(pattern, lengths):
    visibility = Visibility(pattern, lengths, CPU)
    return visibility(slice(None), slice(None)).expand(len(lengths.rows), -1, -1), visibility.real


@quick
@given(sequences() | grids())
def test_dense_masks_and_pair_counts(case):
    seen, real = truth(*case)
    mask = dense_mask(*case, CPU)
    mask = torch.ones_like(seen) if mask is None else mask[:, 0].expand_as(seen)
    assert torch.equal(mask[real], seen[real])
    assert mask.any(-1).all(), "a query that sees nothing would give NaN"
    assert score_pairs(*case) == seen[real].sum()


def as_flex_reads_it(mask, rows):
    """Listed full blocks whole, listed partial blocks through the mask function, and nothing else."""
    queries, keys = mask.seq_lengths

    def listed(counts, indices):
        counted = (torch.arange(indices.shape[-1]) < counts[..., None]).long()
        times = torch.zeros_like(counted).scatter_add(-1, indices.long(), counted)[:, 0]
        assert (times <= 1).all()
        return times == 1

    partial, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(partial.mT, listed(mask.q_num_blocks, mask.q_indices))
    assert torch.equal(full.mT, listed(mask.full_q_num_blocks, mask.full_q_indices))
    assert not (partial & full).any()
    row, query, key = torch.arange(rows)[:, None, None], torch.arange(queries)[:, None], torch.arange(keys)
    partial, full = (table[:, query // BLOCK, key // BLOCK] for table in (partial, full))
    return (full | (partial & mask.mask_mod(row, 0, query, key))).expand(rows, -1, -1)


@quick
@given(sequences() | grids())
def test_block_masks(case):
    pattern, lengths = case
    seen, real = truth(*case)
    if (mask := block_mask(pattern, lengths, CPU)) is None:
        assert seen.all()
        return
    read = as_flex_reads_it(mask, len(lengths.rows))
    assert read.any(-1).all()
    if pattern.neighborhood:
        order = tile_order(pattern.neighborhood, lengths, CPU)
        assert not read[0][:, order.padding[0]].any()
        read = read[:, order.homes[0]][:, :, order.homes[0]]
    assert torch.equal(read[real], seen[real])


def test_tiles_touch_far_fewer_blocks_than_raster_order():
    pattern, lengths = Pattern(neighborhood=Neighborhood((12, 20, 30), (7, 7, 11))), Lengths.fixed(1, 7200)
    mask = block_mask(pattern, lengths, CPU)
    raster = torch.nn.functional.max_pool2d(dense_mask(pattern, lengths, CPU).half(), BLOCK, ceil_mode=True).sum()
    assert (mask.kv_num_blocks + mask.full_kv_num_blocks).sum() < 0.7 * raster


@quick
@given(sequences())
def test_unpadding_keeps_every_token_and_offsets_cover_every_slot(case):
    _, lengths = case
    real = truth(*case)[1]
    order = varlen.unpad(lengths, CPU)
    tokens = torch.arange(1, lengths.slots + 1).view(real.shape) * real
    entered = order.enter(tokens, fill=0)
    assert torch.equal(order.leave(entered)[real], tokens[real])
    sizes = varlen.cu_seqlens(lengths, order, CPU).diff().tolist()
    assert max(sizes) <= lengths.width
    documents = [part for part in entered.flatten().split(sizes) if part.any()]
    assert [len(part) for part in documents] == lengths.documents
    assert all(part.all() for part in documents)


def test_documents_that_overflow_their_row_are_refused():
    with pytest.raises(ValueError, match="do not fit a row of 10"):
        Lengths.packed([[6, 5]], 10)
    assert varlen.boundaries(Lengths.packed([[6, 0, 3]], 10), Order()) == [0, 6, 9, 10]


@quick
@given(st.integers(1, 300), st.integers(1, 300), st.booleans(), st.integers(0, 2**32))
def test_a_mask_tensor_becomes_a_block_mask_that_skips_empty_blocks(queries, keys, per_query, seed):
    generator = torch.Generator().manual_seed(seed)
    kinds = torch.randint(3, (2, 1, 3, 3), generator=generator).repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)
    mask = (kinds == 2) | ((kinds == 1) & (torch.rand(kinds.shape, generator=generator) > 0.5))
    mask = mask[:, :, : queries if per_query else 1, :keys]
    blocks, whole = block_mask_of_tensor(mask, (2, 1, queries, keys)), mask.expand(2, 1, queries, keys)
    assert torch.equal(as_flex_reads_it(blocks, 2), whole[:, 0])
    assert torch.equal(blocks.to_dense() > 0, torch.nn.functional.max_pool2d(whole.float(), BLOCK, ceil_mode=True) > 0)


def test_short_documents_in_a_long_row_get_a_short_max_seqlen():
    problem, _ = example("causal padded", torch.float32, CPU)
    for lengths in (Lengths.padded([60, 3], 2048), Lengths.packed([[60] * 20, [7]], 2048)):
        for order in (varlen.unpad(lengths, CPU), Order()):
            plan = varlen.planned(replace(Naive().plan(problem, lengths), order=order), lengths, CPU)
            assert int(plan.cu_seqlens.diff().max()) <= plan.max_seqlen == 128
            assert plan.cu_seqlens[-1] == order.enter(torch.zeros(2, 2048)).numel()


@pytest.mark.parametrize("width", [2048, 131072])
def test_changing_documents_give_at_most_four_values_of_max_seqlen(width):
    problem, _ = example("causal packed", torch.float32, CPU)
    planner, draw, seen = Planner(FlashAttn()), random.Random(0), set()
    planner._require = lambda problem: None  # its plans need no GPU
    for _ in range(200):
        longest = round(width ** draw.random())
        plan = planner(problem, Lengths.packed([[longest]], width))
        assert longest <= int(plan.cu_seqlens.diff().max()) <= plan.max_seqlen
        seen.add(plan.max_seqlen)
    assert 1 < len(seen) <= 4
