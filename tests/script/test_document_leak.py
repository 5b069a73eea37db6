"""A script's packed documents are tested on a forward pass of its own. Here that is made in this process."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from attnbench import generators
from attnbench.attention import intercept
from attnbench.attention.intercept.dispatch import observe_with, redirect_to
from attnbench.data.packing import neighbours_in
from attnbench.loop.ranks import Ranks
from attnbench.script.packed_passes import PackedPasses
from tests.helpers import CPU

SIZES = [7, 12, 5]
IDS = torch.randperm(60, generator=torch.Generator().manual_seed(0))[None, :24] + 3
POSITIONS = torch.cat([torch.arange(size) for size in SIZES])[None]
NUMBERS = (POSITIONS == 0).cumsum(1)
OFFSETS = torch.tensor([0, 7, 19, 24], dtype=torch.int32)


def passes_of(step):
    intercept.install()
    redirect_to(None)
    passes = PackedPasses()

    def observer(route, original, arguments, named):
        passes.add(CPU, 0)
        return original(*arguments, **named)

    observe_with(observer)
    try:
        step()
    finally:
        observe_with(None)
    return passes


def probed(step):
    leak, notes = passes_of(step).probe(Ranks())
    assert notes == []
    return leak


def decoder(kind="llama", **more):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_attention_heads=2, num_key_value_heads=2, **more)
    return transformers.AutoModelForCausalLM.from_config(config).train()


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"position_ids": POSITIONS}, None),
        ({"position_ids": POSITIONS, "cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}, None),
        ({}, None),
        ({"position_ids": POSITIONS, "attention_mask": torch.ones_like(IDS)}, "even one of all ones"),
        ({"position_ids": POSITIONS, "attention_mask": NUMBERS}, "leave it out"),
        ({"position_ids": POSITIONS, "use_cache": True}, "pass use_cache=False"),
        ({"attention_mask": NUMBERS}, "numbers the documents"),
        ({"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}, "says where documents end"),
    ],
)
@pytest.mark.parametrize("half", [False, True])
def test_a_transformers_model_leaks_unless_only_its_positions_pack(batch, words, half):
    model = decoder(use_cache=False, attention_dropout=0.1)
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        leak = probed(lambda: model(input_ids=IDS, labels=IDS, **batch))
    assert (words in leak and "layers.0.self_attn" in leak) if words else leak is None


def test_the_pass_is_repeated_in_train_mode_where_checkpointing_switches_the_cache_off():
    model = decoder(use_cache=True)
    model.gradient_checkpointing_enable()
    assert probed(lambda: model(input_ids=IDS, labels=IDS, position_ids=POSITIONS).loss.backward()) is None


def test_experts_in_half_precision_are_no_leak():
    model = decoder("mixtral", use_cache=False, num_local_experts=4).bfloat16()
    assert probed(lambda: model(input_ids=IDS, position_ids=POSITIONS)) is None


class Plain(nn.Module):
    """It counts its passes, keeps statistics and draws noise."""

    def __init__(self, separates_by=None):
        super().__init__()
        self.separates_by, self.passes, self.generator = separates_by, 0, None
        self.embedding, self.norm, self.out = nn.Embedding(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)

    def forward(self, tokens, position_ids):
        self.passes += 1
        x = self.embedding(tokens) if tokens.ndim == 2 else tokens
        x = self.norm(x.mT).mT + torch.randn(x.shape, generator=self.generator)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if self.separates_by:
            numbers = (position_ids == 0 if self.separates_by == "positions" else tokens.roll(1) == 1).cumsum(1)
            mask = mask & (numbers[:, None, :, None] == numbers[:, None, None])
        y = functional.scaled_dot_product_attention(*[x[:, None]] * 3, mask, scale=0.01)
        return self.out(y[:, 0]).sum()


class TakesADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Plain()

    def forward(self, batch):
        return self.inner.forward(batch["text"], batch["position_ids"])


def test_a_plain_model_leaks_unless_it_masks():
    assert "first in out (Linear)" in probed(lambda: Plain()(IDS, POSITIONS))
    assert "first in out (Linear)" in probed(lambda: Plain()(torch.randn(1, 24, 16), POSITIONS))
    assert "first in inner.out" in probed(lambda: TakesADict()({"text": IDS, "position_ids": POSITIONS}))
    assert probed(lambda: Plain("positions")(IDS, POSITIONS)) is None


def test_the_token_that_ends_each_document_is_not_changed():
    ids = IDS.masked_fill(POSITIONS.roll(-1) == 0, 1)
    assert probed(lambda: Plain("end token")(ids, POSITIONS)) is None


def test_the_probe_leaves_no_trace():
    model, ids = Plain(), IDS.clone()
    passes = passes_of(lambda: model(ids, POSITIONS))
    weights, draws = {name: x.clone() for name, x in model.state_dict().items()}, generators.fingerprint()
    assert passes.probe(Ranks())[0]
    assert generators.fingerprint() == draws
    assert model.passes == 1
    assert all(x.training and not x._forward_hooks for x in model.modules())
    assert torch.equal(ids, IDS)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_model_that_cannot_be_tested_gets_a_note_and_no_finding():
    model = Plain("positions")
    model.generator = torch.Generator()
    passes = passes_of(lambda: model(IDS, POSITIONS))
    leak, (note,) = passes.probe(Ranks())
    assert leak is None
    assert "other results each time" in note
    model.out = None
    assert "failed with TypeError" in passes.probe(Ranks())[1][0]


def joined(*runs):
    return torch.cat([torch.as_tensor(run) for run in runs])[None]


PADDED_LEFT, PADDED_RIGHT = joined([0] * 6, IDS[0, :18]), joined(IDS[0, :18], [0] * 6)
NOT_PACKED = {
    "padding on the left": {"position_ids": joined([1] * 6, range(18)), "attention_mask": PADDED_LEFT > 0},
    "masked, with positions": {"position_ids": joined(range(6), range(18)), "attention_mask": PADDED_LEFT > 0},
    "on the left, no mask": {"input_ids": PADDED_LEFT, "position_ids": joined(range(6), range(18))},
    "on the right, no mask": {"input_ids": PADDED_RIGHT, "position_ids": joined(range(18), range(6))},
    "a mask with a hole": {"attention_mask": joined([1] * 9, [0] * 6, [1] * 9)},
    "several axes": {"position_ids": torch.stack([joined(range(24)), joined(range(24)) // 4, joined(range(24)) % 4])},
    "axes last": {"position_ids": torch.stack([joined(range(24)) % 4, joined(range(24)) // 4], -1)},
    "an image's rows": {"position_ids": joined(range(24)) // 4},
    "an image's columns": {"input_ids": torch.randn(1, 24, 8), "position_ids": joined(range(24)) % 4},
    "a shared prompt": {"position_ids": joined(range(16), range(8, 16))},
    "positions that skip": {"position_ids": joined(range(12), range(100, 112))},
    "one document a row": {"input_ids": IDS.view(2, 12), "cu_seqlens": torch.tensor([0, 12, 24])},
}


@pytest.mark.parametrize("name", NOT_PACKED)
def test_what_only_looks_like_packing(name):
    assert neighbours_in({"input_ids": IDS} | NOT_PACKED[name]) is None


@pytest.mark.parametrize(
    "batch",
    [
        {"position_ids": POSITIONS + 2},
        {"position_ids": POSITIONS.expand(3, 1, -1)},
        {"position_ids": POSITIONS + 40 * (NUMBERS == 1)},
        {"document_ids": NUMBERS - 1},
        {"input_ids": IDS[0], "cu_seqlens": OFFSETS},
    ],
)
def test_packing_is_read_in_each_usual_form(batch):
    pair = neighbours_in({"input_ids": IDS} | batch)
    assert (pair.first, pair.second) == (range(7), range(7, 19))
