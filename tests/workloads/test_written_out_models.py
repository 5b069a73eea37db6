"""The attention that an own model writes out goes to the backend under test."""

from pathlib import Path

import pytest
import torch

from attnbench.attention.backend import UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check.case import WrongError
from attnbench.attention.intercept.written_out import call, deferred
from attnbench.fit import checkpoint
from attnbench.verify.prepare import prepare_workload
from attnbench.workloads import written_out
from tests.helpers import tiny_fit, tiny_run, workload_of

MODELS = Path(__file__).with_name("written_out_models.py")
WHOLE = {"mode": "aot_eager", "fullgraph": True}
seldom = [pytest.mark.slow, pytest.mark.extended]


def net(name="Net", **args):
    return {"model": {"name": f"{MODELS}:{name}", "args": args}, "data": {"batch_size": 3, "seq_len": 24}}


def gradient(workload):
    workload.forward_pass(workload.arguments(workload.batches(0)[0])).backward()
    return torch.cat([x.grad.flatten() for x in workload.module.parameters()])


@pytest.mark.parametrize(
    ("args", "config"),
    [
        ({}, {}),
        ({"dropout": 0.1}, {"precision": "bf16-mixed"}),
        ({"layer": "Torchs"}, {"precision": "bf16-true"}),
        ({"reentrant": True}, {}),
        ({"reentrant": False}, {}),
        pytest.param({"reentrant": False}, {"compile": WHOLE}, marks=seldom),
        pytest.param({"layer": "Torchs"}, {"compile": WHOLE}, marks=seldom),
        pytest.param({"dropout": 0.1}, {"compile": WHOLE | {"scope": "block"}}, marks=seldom),
    ],
    ids=str,
)
def test_it_becomes_a_call_and_passes_the_check(args, config, tmp_path):
    workload = workload_of(tmp_path, **net(**args), **config)
    (found,) = workload.attention_calls()
    pattern = found.problem.pattern
    assert (found.count, pattern.causal, pattern.dropout) == (2, "layer" not in args, args.get("dropout", 0))
    prepared = prepare_workload(workload)
    assert (prepared.not_swapped, prepared.check.model > 0) == ([], True)


@pytest.mark.parametrize("compile", ["eager", pytest.param(WHOLE, marks=pytest.mark.slow)], ids=str)
def test_the_backend_computes_it_and_as_is_keeps_the_models_own_lines(compile, tmp_path, monkeypatch):
    def found(attention):
        torch.compiler.reset()
        return gradient(workload_of(tmp_path, **net(), attention=attention, compile=compile))

    own = found("as_is")
    torch.testing.assert_close(found("naive"), own)
    monkeypatch.setattr(Naive, "call", lambda self, q, k, v, plan: q + k + v)
    assert not torch.allclose(found("naive"), own, atol=1e-4)
    monkeypatch.setattr(call, "formula", None)
    assert torch.equal(found("as_is"), own)


def test_a_misreading_is_found_by_the_models_own_lines_and_does_not_fail_as_is(tmp_path, monkeypatch):
    monkeypatch.setattr(deferred, "attend", lambda q, *others: call.attend(q * 1.1, *others))
    with pytest.raises(WrongError, match="written out was misread"):
        prepare_workload(workload_of(tmp_path, **net()))
    assert prepare_workload(workload_of(tmp_path, **net(), attention="as_is")).check.model < 1


@pytest.mark.parametrize(("needed", "searched"), [(None, 2), (3, 3)])
def test_the_search_computes_the_scores_of_two_rows_unless_the_model_needs_all(needed, searched, tmp_path, monkeypatch):
    rows, agrees = [], written_out._agrees
    monkeypatch.setattr(written_out, "_agrees", lambda found, result: rows.append(len(result)) or agrees(found, result))
    assert workload_of(tmp_path, **net(rows=needed)).problems()
    assert rows == [searched]


@pytest.mark.slow
def test_a_row_whose_graph_keeps_the_models_own_lines_is_refused(tmp_path):
    with pytest.raises(UnavailableError, match=r"written_out_models.py:\d+ stays written out, since the graph breaks"):
        prepare_workload(workload_of(tmp_path, **net(layer="Interrupted"), compile="aot_eager"))


@pytest.mark.slow
@pytest.mark.extended
def test_it_is_ranked(tmp_path):
    cells = tiny_run(tmp_path, **net(dropout=0.1), sweep={"attention": ["as_is", "sdpa", "naive"]}).cells
    assert [(cell.status, cell.not_swapped) for cell in cells] == [("ok", [])] * 3


@pytest.mark.slow
@pytest.mark.extended
def test_fit_ends_with_the_weights_of_the_models_own_lines(tmp_path):
    def weights(attention):
        tiny_fit(tmp_path / attention, **net("Lit"), attention=attention, train={"steps": 5})
        return checkpoint.load(tmp_path / attention / "training/checkpoint.pt")["model"]

    torch.testing.assert_close(weights("sdpa"), weights("as_is"), rtol=1e-4, atol=1e-4)
