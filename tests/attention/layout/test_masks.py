"""The backends' masks and orders against the oracle's, which shares no code with them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.attention import Lengths, Neighborhood, Pattern
from attnbench.attention.backends import varlen
from attnbench.attention.check.oracle import Visibility
from attnbench.attention.flops import score_pairs
from attnbench.attention.layout.block_mask import BLOCK, block_mask, tile_order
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
        table = torch.zeros(indices.shape, dtype=torch.bool)
        return table.scatter(-1, indices.long(), torch.arange(indices.shape[-1]) < counts[..., None])[:, 0]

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
