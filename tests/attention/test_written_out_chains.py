"""Random chains between two products. All give the plain code's results, and those that are attention are fused.

`CHAINS=2000` tries more of them.
"""

import os
import random

import pytest
import torch

from tests.attention.test_written_out import inputs, results, searched, swapped
from tests.attention.written_out_forms import Given

CHAINS = int(os.environ.get("CHAINS", "60"))
# Each gives `s` the axes [rows, heads, queries, keys].
FIRST = [
    "q @ k.mT",
    "torch.matmul(q * 0.5, k.transpose(2, 3))",
    "(k @ q.mT).mT",
    "torch.einsum('bhid,bhjd->bhij', q, k)",
    "torch.einsum('ibhd,jbhd->ijbh', q.permute(2, 0, 1, 3), k.permute(2, 0, 1, 3)).permute(2, 3, 0, 1)",
    "torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(2, 4, 12, 12)",
    "torch.baddbmm(g.bias[:1], q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.3).unflatten(0, (2, 4))",
    "q @ k[:, :1].mT",
    "q[:1] @ k.mT",
]
SCALES = ["s = s * 0.4", "s = 0.7 * s", "s = s / 3", "s *= 1.5", "s /= 2", "s = s.mul(0.3)", "s = s.div_(1.2)"]
BEFORE_MASKS = ["s = s * g.temperature", "s = s / g.temperature[0, 0, 0]", "s = -s"]
CAPS = ["s = torch.tanh(s / 4) * 4", "s = 9 * (s * 0.1).tanh()"]
BIASES = ["s = s + g.bias", "s = g.bias[0] + s", "s += g.bias[:, :1]", "s = s.sub(g.bias, alpha=2)", "s = s + 3"]
BLIND = "s = s.where(keys & keys.mT, -1e6)"
MASKS = [
    "s = s.masked_fill(future, -torch.inf)",
    "s.masked_fill_(future, -1e9)",
    "s = s.masked_fill(~keys, torch.finfo(torch.float32).min)",
    "s = torch.where(keys, s, -1e6)",
    "s = torch.where(future, torch.tensor(-1e7), s)",
    "s[:, :, future] = -torch.inf",
    "s[..., future] = -1e9",
    "s[~keys.expand_as(s)] = -torch.inf",
    "s = s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(1), -torch.inf)",
    "s = s + s.new_full((12, 12), -torch.inf).triu(1).type_as(s)",
    BLIND,
    "s = s + torch.zeros(2, 1, 1, 12).masked_fill(~keys, -1e4)",
    "s = (s.reshape(8, 144) + torch.zeros(12, 12).masked_fill(future, -torch.inf).view(144)).view(2, 4, 12, 12)",
]
ANYWHERE = [
    *("s = s.clone()", "s = s.contiguous()", "s = s.to(torch.float64)", "s = s.type_as(v)", "g.weights = s"),
    *("s = s.reshape(8, 12, 12).view(2, 4, 12, 12)", "s = s.transpose(0, 2).transpose(2, 0)"),
]
SOFTMAXES = [
    *("s = s.softmax(-1)", "s = F.softmax(s, dim=3)", "s = s.mT.softmax(2).mT", "s = nn.Softmax(-1)(s)"),
    "s = (s - s.amax(-1, keepdim=True)).softmax(-1)",
    "s = s.reshape(-1, 12).softmax(1).view(2, 4, 12, 12)",
]
AFTER = ["s = F.dropout(s, 0.5, training=False)", "s = nn.Dropout(0.0)(s)", "g.weights = s.mean(1).detach()"]
SECOND = [
    "s @ v",
    "torch.einsum('bhij,bhjd->bihd', s, v)",
    "(v.mT @ s.mT).mT",
    "s.flatten(0, 1).bmm(v.flatten(0, 1)).view(8, 96)",
    "s.matmul(v[:, :1, :, :3])",
]
WRONG_BEFORE = [
    *("s = s * g.bias", "s = s.relu()", "s = s.clamp(max=1)", "s[:, :, 0] = 1", "s.data.mul_(2)", "s.mT.add_(g.bias)"),
    *("s = s.masked_fill(future, 0)", "s = s.masked_fill(future, -3)", "s = s + s.mT", "s = s * s", "s = 1 - s"),
    *("s = s - s.amax(-2, keepdim=True)", "s = (s + g.bias).tanh()", "s = s.reshape(2, 12, 4, 12).transpose(1, 2)"),
    *("q.mul_(2)", "s = torch.einsum('bhij,gh->bgij', s, g.bias[:, 0, :4])", "t = s * 1; s += g.bias; s = s + t"),
    *("s = Doubled.apply(s)", "s.view(-1)[0] += 5", "s = s.masked_fill(future, -1e9) * 1e-9"),
    *(
        "s[future[:2, :4]] = -1e9",
        "s[:, :, future[3]] = -1e9",
        "s[[1, 0]] = 2",
        "s[s > 1] = -1e9",
        "s[..., future] = 0",
    ),
]
WRONG_SOFTMAXES = ["s = s.softmax(-2)", "s = s.softmax(1)", "s = s.sigmoid()", "s = s.flatten(2).softmax(2).view_as(s)"]
WRONG_AFTER = [
    *("s = s * g.bias.sigmoid()", "s = torch.einsum('bhij,gh->bgij', s, g.bias[:, 0, :4])", "s = s + 0.1", "s = s.mT"),
    *("s = s.masked_fill(future, 0)", "extra = (s * g.bias).sum()", "s = s.softmax(-1)", "s = s / s.sum(-2, True)"),
    *("s.register_hook(lambda x: 2 * x)", "s = s.detach()", "s = Doubled.apply(s)", "s = s * 2"),
]
WRONG_AT_THE_END = [
    *("extra = (s * s).sum()", "extra = s.mean(1)[0, 1, 0]", "s.register_hook(lambda x: 2 * x)"),
    "g.weights = s[[1, 0]]",
]
HEAD = """
import torch
from torch import nn
from torch.nn import functional as F

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient

def chain(q, k, v, g):
    future, keys, extra = torch.ones(12, 12, dtype=torch.bool).triu(1), g.real[:, None, None], 0
    q, k = (q * 1, k.detach()) if CHANGES_Q else (q, k)
"""


def chain_of(seed):
    """Return its source, and whether it is attention."""
    draw = random.Random(seed)

    def some(lines, most):
        return draw.sample(lines, draw.randint(0, most))

    def shuffled(lines):
        return draw.sample(lines, len(lines))

    parts = [
        shuffled(some(SCALES, 1) + some(BEFORE_MASKS, 1)) + some(CAPS, 1),
        shuffled(some(SCALES, 1) + some(BIASES, 2) + some(MASKS, 2) + some(ANYWHERE, 2)),
        [draw.choice(SOFTMAXES)],
        shuffled(some(AFTER, 1) + some(ANYWHERE, 2)),
        [f"output = {draw.choice(SECOND)}"],
    ]
    if parts[0][-1:] == CAPS[1:] or parts[0][-1:] == CAPS[:1]:
        parts[0].append("s = s.clone()")  # or a later write in place would spoil tanh's backward pass
    if not (is_attention := draw.random() < 0.5):
        place, lines = draw.choice([(0, WRONG_BEFORE), (2, WRONG_SOFTMAXES), (3, WRONG_AFTER), (4, WRONG_AT_THE_END)])
        parts[place] = [*([] if place == 2 else parts[place]), draw.choice(lines)]
        parts[0].append("s = s.clone()")
    lines = [f"s = {draw.choice(FIRST)}", *(line for part in parts for line in part), "return output + extra"]
    # No kernel caps a bias. And a bias that is added to a query's fills is rounded too coarsely for the proof.
    after_blind_queries = lines[lines.index(BLIND) :] if BLIND in lines else []
    is_attention &= not ("baddbmm" in lines[0] and {*CAPS} & {*lines}) and not {*BIASES} & {*after_blind_queries}
    source = HEAD.replace("CHANGES_Q", str("q.mul_(2)" in lines)) + "".join(f"    {line}\n" for line in lines)
    return source, is_attention


def compare(seed, folder, wrap=lambda function: function):
    source, is_attention = chain_of(seed)
    (file := folder / "chain.py").write_text(source)
    names = {}
    exec(compile(source, str(file), "exec"), names)
    torch.manual_seed(seed)
    qkv, given = inputs(), Given()
    try:
        expected, weights = results(names["chain"], qkv, given), given.weights
    except RuntimeError:
        assert not is_attention
        pytest.skip("the plain code fails")
    if not all(x.isfinite().all() for x in expected):
        pytest.skip("the plain code gives NaN")
    search = searched(names["chain"], *qkv, given)
    with swapped() as backend:
        found = results(wrap(names["chain"]), qkv, given)
    torch.testing.assert_close(
        [found, given.weights], [expected, weights], rtol=1e-7, atol=1e-7, msg=lambda x: x + source
    )
    assert backend.problems or not is_attention, (search.reasons(), source)


@pytest.mark.parametrize("seed", range(CHAINS))
def test_eager(seed, tmp_path):
    compare(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("seed", range(CHAINS // 5))
def test_compiled(seed, tmp_path):
    compare(seed, tmp_path, lambda function: torch.compile(function, backend="aot_eager"))
