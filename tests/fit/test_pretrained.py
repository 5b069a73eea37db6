"""Parity with transformers."""

import pytest
import torch
import transformers

from attnbench.attention import Lengths
from attnbench.fit.pretrained import gpt2_tensors, load_gpt2, load_t5, t5_tensors
from attnbench.models.fast.loss import IGNORE
from attnbench.models.layers import plan_for

pytestmark = pytest.mark.slow


def relative(ours, theirs):
    return float((ours - theirs).abs().max() / theirs.abs().max())


def assert_same_gradients(ours, theirs):
    for name, parameter in ours.named_parameters():
        rows = len(theirs[name])
        assert relative(parameter.grad[:rows], theirs[name]) < 1e-4, name
        assert not parameter.grad[rows:].any(), "spare rows must not be trained"


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters(remove_duplicate=False)}


@pytest.mark.hub
@torch.no_grad()
def test_gpt2_logits(record_property):
    name = "openai-community/gpt2"
    text = "Attention is all that this model needs, or so its authors hoped. " * 8
    ids = transformers.AutoTokenizer.from_pretrained(name)([text, text], return_tensors="pt").input_ids
    error = relative(load_gpt2(name).logits(ids), transformers.GPT2LMHeadModel.from_pretrained(name)(ids).logits)
    record_property("error", error)
    assert error < 1e-4


def test_gpt2_loss_and_gradients():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_head=4, n_embd=64, vocab_size=301, initializer_range=0.2)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    ours = load_gpt2(theirs)
    ids = torch.randint(301, (3, 97))
    labels = torch.cat([ids[:, 1:], torch.full((3, 1), IGNORE)], dim=1)
    loss = ours(ids, torch.arange(97)[None], labels, plan_for(ours, ours.problem, Lengths.fixed(3, 97)))
    expected = theirs(ids, labels=ids).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    assert_same_gradients(ours, gpt2_tensors(gradients_of(theirs), 2))


def test_a_variant_that_ours_cannot_compute_is_refused():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, activation_function="relu")
    with pytest.raises(ValueError, match="activation_function='relu'"):
        load_gpt2(transformers.GPT2LMHeadModel(config))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.parametrize("lengths", [None, [300, 41, 1]])
@torch.no_grad()
def test_t5_hidden_states(name, lengths, record_property):
    torch.manual_seed(0)
    ids = torch.randint(3, 32000, (3, 300))
    real = torch.arange(300) < torch.tensor(lengths or [300] * 3)[:, None]
    theirs = transformers.T5EncoderModel.from_pretrained(name)(ids, attention_mask=real).last_hidden_state
    error = relative(load_t5(name).encode(ids, lengths)[real], theirs[real])
    record_property("error", error)
    assert error < 1e-4


@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_t5_gradients_with_the_bias_tables(activation):
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "num_heads": 3, "d_model": 32, "d_kv": 16, "d_ff": 48, "vocab_size": 99}
    theirs = transformers.T5EncoderModel(transformers.T5Config(**sizes, feed_forward_proj=activation)).eval()
    ours = load_t5(theirs)
    ids, real = torch.randint(99, (2, 200)), torch.arange(200) < torch.tensor([200, 77])[:, None]
    weights = torch.randn(2, 200, 32) * real[..., None]
    (ours.encode(ids, [200, 77]) * weights).sum().backward()
    (theirs(ids, attention_mask=real).last_hidden_state * weights).sum().backward()
    assert ours.bias_table.grad.any()
    assert_same_gradients(ours, t5_tensors(gradients_of(theirs), 2))
