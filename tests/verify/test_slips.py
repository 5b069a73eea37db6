"""Slips in the user's own attention calls are named, and sound calls are left alone."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from attnbench.attention import intercept
from attnbench.attention.intercept.dispatch import observe_with, redirect_to
from attnbench.verify.prepare import prepare_workload
from attnbench.verify.slips import Slips
from tests.helpers import workload_of
from tests.verify.test_own_models import LLAMA

MODELS = Path(__file__).with_name("slipping_models.py")
CAUSAL = torch.ones(8, 8, dtype=torch.bool).tril()
REAL = torch.arange(8) < torch.tensor([[8], [5]])


@pytest.fixture
def slips():
    intercept.install()
    redirect_to(None)
    slips = Slips()

    def observer(route, original, arguments, named):
        slips.add(route, arguments, named)
        return original(*arguments, **named)

    observe_with(observer)
    yield slips
    observe_with(None)


def attend(mask=None, queries=8, keys=8, **named):
    q, k = (torch.randn(2, 2, size, 4, requires_grad=True) for size in (queries, keys))
    return functional.scaled_dot_product_attention(q, k, k, mask, **named)


def by_key(mask):
    return mask[:, None, None]


def additive(mask, hidden=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(~mask, hidden)


def multi_head(**masks):
    x = torch.randn(2, 8, 8)
    nn.MultiheadAttention(8, 2, batch_first=True)(x, x, x, need_weights=False, **masks)


class Layer(nn.Module):
    def __init__(self, follows_the_mode=False, bias=None):
        super().__init__()
        self.follows_the_mode, self.bias = follows_the_mode, bias

    def forward(self, _=None):
        dropout = 0.0 if self.follows_the_mode and not self.training else 0.1
        return attend(None if self.bias is None else self.bias * 1, dropout_p=dropout)


def decode(*sizes, queries=1):
    with torch.no_grad():
        for keys in sizes:
            attend(queries=queries, keys=keys, is_causal=True)


def trained_bias(reentrant):
    layer = Layer(follows_the_mode=True, bias=nn.Parameter(CAUSAL.float()))
    torch.no_grad()(layer.eval())()
    checkpoint(layer.train(), torch.ones(1, requires_grad=True), use_reentrant=reentrant).sum().backward()


def evaluation_before_the_backward_pass():
    output = checkpoint(layer := Layer(), torch.ones(1, requires_grad=True), use_reentrant=True)
    layer.eval()
    output.sum().backward()


SLIPS = {
    "a causal mask of floats": (lambda: attend(CAUSAL.float()), "has 0 and 1"),
    "padding as floats": (lambda: attend(by_key(REAL).float().expand(2, 2, 8, 8)), "has 0 and 1"),
    "cast and added": (lambda: attend(additive(CAUSAL) + by_key(REAL)), "has 0 and 1"),
    "in a teacher": (torch.no_grad()(lambda: attend(CAUSAL.float())), "has 0 and 1"),
    "floats in the module": (lambda: multi_head(key_padding_mask=(~REAL).float()), "has 0 and 1"),
    "inverted causal": (lambda: attend(~CAUSAL), "only later keys"),
    "inverted with padding": (lambda: attend(~(CAUSAL & by_key(REAL))), "only later keys"),
    "inverted in the module": (lambda: multi_head(attn_mask=CAUSAL), "only later keys"),
    "inverted padding": (lambda: attend(by_key(~REAL)), "padding mask the wrong way"),
    "inverted padding in the module": (lambda: multi_head(key_padding_mask=REAL), "padding mask the wrong way"),
    "dropout": (lambda: nn.Sequential(Layer()).eval()(None), "has dropout"),
    "decoding": (lambda: decode(5, 6), "fewer queries than keys"),
    "a memory": (lambda: attend(keys=12, is_causal=True), "fewer queries than keys"),
}
SOUND = {
    "boolean": lambda: attend(CAUSAL & by_key(REAL)),
    "additive": lambda: [attend(additive(CAUSAL, hidden)) for hidden in (-torch.inf, -1e4, -100.0)],
    "all ones, or all zeros": lambda: [attend(torch.full((8, 8), x)) for x in (0.0, 1.0)],
    "distances": lambda: attend((torch.arange(8.0)[:, None] - torch.arange(8)).abs()),
    "a trained bias": lambda: trained_bias(reentrant=False),
    "a trained bias, reentrant": lambda: trained_bias(reentrant=True),
    "from right to left": lambda: attend(CAUSAL.T),
    "only earlier keys": lambda: attend(CAUSAL.tril(-1)),
    "padding on the left": lambda: attend(by_key(REAL.flip(1) & (torch.arange(8) > 0))),
    "causal, padding on the left": lambda: attend(CAUSAL & by_key(REAL.flip(1) & (torch.arange(8) > 0))),
    "an empty row": lambda: attend(by_key(REAL & torch.tensor([[False], [True]]))),
    "a dropped condition": lambda: attend(torch.zeros(2, 1, 1, 5, dtype=torch.bool), keys=5),
    "the module's masks": lambda: multi_head(attn_mask=~CAUSAL, key_padding_mask=~REAL),
    "dropout by the mode": lambda: Layer(follows_the_mode=True).eval()(),
    "a teacher in train mode": torch.no_grad()(lambda: Layer()()),
    "dropout switched on again": lambda: (model := nn.Sequential(Layer()).eval(), model[0].train(), model(None)),
    "dropout outside modules": torch.no_grad()(lambda: attend(dropout_p=0.1)),
    "eval mode while it recomputes": evaluation_before_the_backward_pass,
    "prompts in a fixed cache": lambda: (decode(16, 16), decode(16, 24, queries=5)),
    "a memory, lined up": lambda: attend(causal_lower_right(8, 12), keys=12),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_named_with_its_line(name, slips):
    make, words = SLIPS[name]
    make()
    (found,) = slips.found()
    assert found.startswith("at test_slips.py:")
    assert words in found


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_call_is_left_alone(name, slips):
    SOUND[name]()
    assert slips.found() == []


def net(kind, tmp_path, seq_len=16, **config):
    model = {"name": f"{MODELS}:Net", "args": {"kind": kind}}
    return prepare_workload(workload_of(tmp_path, model=model, data={"seq_len": seq_len, "batch_size": 2}, **config))


@pytest.mark.parametrize(
    ("kind", "attention"), [("sound", "as_is"), ("dropout", "naive"), ("dropout", "as_is"), ("float", "naive")]
)
def test_an_own_models_slips_are_found_by_its_check(kind, attention, tmp_path):
    line = next(n for n, text in enumerate(MODELS.read_text().splitlines(), 1) if text.endswith("# the call"))
    found = net(kind, tmp_path, attention=attention).check.suspect_calls
    assert [each.partition(",")[0] for each in found] == ([] if kind == "sound" else [f"at {MODELS.name}:{line}"])


def test_own_batches_whose_mask_numbers_the_documents_leak(tmp_path):
    data = {"name": f"{MODELS}:numbered_rows", "batch_size": 2}
    check = prepare_workload(workload_of(tmp_path, model={"name": "hf", "id": "llama", "args": LLAMA}, data=data)).check
    assert "layers.0.self_attn" in check.document_leak


@pytest.mark.parametrize(("attention", "differs"), [("as_is", True), ("naive", False)])
def test_transformers_default_is_another_function_where_it_drops_a_soft_cap(attention, differs, tmp_path, monkeypatch):
    # As in the releases whose default for this model is SDPA, and whose SDPA takes no notice of the cap.
    monkeypatch.setattr("transformers.models.gemma2.modeling_gemma2.Gemma2PreTrainedModel._supports_sdpa", True)
    theirs = AttentionInterface._global_mapping
    monkeypatch.setitem(theirs, "sdpa", lambda *x, softcap, **named: sdpa_attention_forward(*x, **named))
    args = LLAMA | {"num_key_value_heads": 2, "head_dim": 16, "attn_logit_softcapping": 0.01}
    model, data = {"name": "hf", "id": "gemma2", "args": args}, {"seq_len": 16, "batch_size": 2}
    check = prepare_workload(workload_of(tmp_path, model=model, data=data, attention=attention)).check
    assert ("soft cap" in (check.different_function or "")) == differs


@pytest.mark.extended
@pytest.mark.parametrize(("kind", "differs"), [("lists", True), ("mod", False)])
def test_uncompiled_flex_attention_is_another_function_where_the_lists_matter(kind, differs, tmp_path):
    check = net(kind, tmp_path, seq_len=256, attention="as_is", **{"pass": "forward"}).check
    assert ("ignores its BlockMask's lists" in (check.different_function or "")) == differs
