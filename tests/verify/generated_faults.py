"""Faulty backends, made by combining what goes wrong, where it shows, and when or in which use of the call."""

from itertools import product

import torch

from attnbench.attention.backend import repeat_kv

WHAT = (
    *("next key seen", "documents leak", "last tile of keys lost", "scale off by 5%", "one head takes another's keys"),
    *("scores clamped", "values clamped", "buffer shared by layers", "values of the call before", "mask kept by shape"),
)
# What a backend can leave out, and the model's key that asks for it.
LEFT_OUT = {"cap": {"softcap": 50.0}, "sinks": {"sinks": True}, "slopes": {"alibi": True}, "chunks": {"chunk": 8}}
WHAT += tuple(f"{name} left out" for name in LEFT_OUT)
WHERE = ("output", "dq", "dk", "dv")
WHEN = ("always", "after some calls", "on new documents", "beyond a length", "under dropout", "in one layer")
FAULTS = list(product(WHAT, WHERE, WHEN))
LAYERS, LONG = 3, 60
# How a script uses the call. The last two show only in the backward pass.
HOW = ("offset", "third row", "remainder", "long", "frozen", "gradient's layout", "second pass")
_OF_PLAIN_ROWS = [what for what in WHAT if what.split()[0] not in (*LEFT_OUT, "documents", "mask")]
FAULTS_OF_USE = list(product(_OF_PLAIN_ROWS, WHERE, HOW))


def attention(q, k, v, visible, scale, keep, limit=None, *, cap=None, sinks=None, slopes=None):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, repeat_kv(k, q.shape[2])) * scale
    scores = scores.clamp(-limit, limit) if limit else scores
    scores = cap * torch.tanh(scores / cap) if cap else scores
    if slopes is not None:
        scores = scores - slopes[:, None, None] * (torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1]))
    scores = scores.masked_fill(~visible, float("-inf"))
    weights = scores.softmax(-1) * keep
    if sinks is not None:
        weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", weights, repeat_kv(v, q.shape[2]))


class ThroughAWorkspace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, function, workspace):
        ctx.function, ctx.workspace, workspace[q.shape] = function, workspace, (q.clone(), k.clone(), v.clone())
        return function(q, k, v)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in ctx.workspace[gradient.shape]]
            return *torch.autograd.grad(ctx.function(*inputs), inputs, gradient), None, None


class RightUnlessUsedSo(torch.autograd.Function):
    """Sends the gradient to the faulty result in one kind of backward pass, and otherwise to the right one."""

    @staticmethod
    def forward(ctx, right, faulty, how):
        ctx.how, ctx.passes = how, 0
        return right.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.passes += 1
        strikes = ctx.passes > 1 if ctx.how == "second pass" else not gradient.is_contiguous()
        return gradient * (not strikes), gradient * strikes, None


class Faulty:
    """A function for `register`, for causal attention over rows or packed documents. Without `what` it is honest."""

    def __init__(self, what=None, where=None, when=None):
        self.what, self.where, self.when = what, where, when
        self.calls, self.documents, self.kept = 0, [], {}

    def __call__(self, q, k, v, plan):
        rows, tokens, heads, _ = q.shape
        bounds = torch.arange(rows + 1) * tokens if plan.cu_seqlens is None else plan.cu_seqlens
        document = torch.bucketize(torch.arange(rows * tokens), bounds, right=True).view(rows, 1, tokens)
        same, causal = document[..., None] == document[:, :, None], torch.ones(tokens, tokens, dtype=torch.bool).tril()
        keep = torch.nn.functional.dropout(torch.ones(rows, heads, tokens, tokens), plan.dropout)
        terms = {"cap": plan.softcap, "sinks": plan.sinks, "slopes": plan.alibi_slopes}
        self.terms = terms | {"sinks": None if plan.sinks is None else plan.sinks.detach()}
        self.calls += 1
        if not self.what or not (self.is_used_so(q, k) if self.when in HOW else self.strikes(plan)):
            return attention(q, k, v, same & causal, plan.scale, keep, **terms)
        faulty = self.faulty(q, k, v, same, causal, plan, keep, terms)
        if self.when in HOW[-2:]:
            return RightUnlessUsedSo.apply(attention(q, k, v, same & causal, plan.scale, keep), faulty, self.when)
        return faulty

    def is_used_so(self, q, k):
        rows, tokens = q.shape[:2]
        frozen = k.requires_grad and not q.requires_grad
        uses = (k.storage_offset() > 0, rows > 2, tokens % 16 == 5, tokens > 32, frozen, True, True)
        return uses[HOW.index(self.when)]

    def faulty(self, q, k, v, same, causal, plan, keep, terms):
        if self.where == "output":
            right = attention(q, k, v, same & causal, plan.scale, keep, **terms)
            return self.broken(q, k, v, same, causal, plan.scale, keep).detach() + (right - right.detach())
        struck = [name == self.where for name in WHERE[1:]]
        others = [x.detach() if is_struck else x for x, is_struck in zip((q, k, v), struck, strict=True)]
        one = [x if is_struck else x.detach() for x, is_struck in zip((q, k, v), struck, strict=True)]
        wrong = self.broken(*one, same, causal, plan.scale, keep)
        return attention(*others, same & causal, plan.scale, keep, **terms) + (wrong - wrong.detach())

    def strikes(self, plan):
        if (bounds := plan.cu_seqlens.tolist()) not in self.documents:
            self.documents.append(bounds)
        return {
            "always": True,
            "after some calls": self.calls > 45,
            "on new documents": self.documents.index(bounds) > 4,
            "beyond a length": int(plan.cu_seqlens.diff().max()) > LONG,
            "under dropout": plan.dropout > 0,
            "in one layer": self.calls % LAYERS == 2,
        }[self.when]

    def broken(self, q, k, v, same, causal, scale, keep):
        visible, limit, what = same & causal, None, self.what
        if what == "next key seen":
            visible = same & torch.ones_like(causal).tril(1)
        elif what == "documents leak":
            visible = causal
        elif what == "last tile of keys lost":
            visible = visible & ((torch.arange(q.shape[1]) < q.shape[1] - 16) | torch.eye(q.shape[1], dtype=torch.bool))
        elif what == "scale off by 5%":
            scale *= 1.05
        elif what == "one head takes another's keys":
            k = k[:, :, [0] * k.shape[2]]
        elif what == "scores clamped":
            limit = 10
        elif what == "values clamped":
            v = v.clamp(-6, 6)
        elif what == "buffer shared by layers":
            return ThroughAWorkspace.apply(q, k, v, lambda *x: attention(*x, visible, scale, keep), self.kept)
        elif what == "values of the call before":
            before, self.kept[v.shape] = self.kept.get(v.shape, v.detach()), v.detach().clone()
            v = v + (before - v.detach())
        elif what == "mask kept by shape":
            visible = self.kept.setdefault(q.shape, visible)
        elif what == "chunks left out":
            visible = visible | (causal & ~causal.tril(-2))
        terms = {name: x for name, x in self.terms.items() if what != f"{name} left out"}
        return attention(q, k, v, visible, scale, keep, limit, **terms)
