"""The user's own model, unchanged or with our Attention module."""

import copy
import pickle
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from attnbench import use
from attnbench.attention import Attention, Lengths, Pattern
from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept import flash_calls as flash_routes
from attnbench.attention.intercept.dispatch import redirect_to
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.sdpa_calls import scaled_dot_product_attention
from attnbench.attention.registry import get_backend
from attnbench.errors import InputError
from attnbench.user_code import run_file
from attnbench.verify.prepare import prepare_workload
from attnbench.workloads.set_up import accepted_backend
from tests.helpers import FAULTS, by_backend, installed, tiny_run, workload_of

OWN, FLASH = (Path(__file__).with_name(name) for name in ("own_models.py", "flash_models.py"))
TEXT = {"batch_size": 2, "seq_len": 48}
WHOLE = {"mode": "aot_eager", "fullgraph": True}
real_sdpa = torch._C._nn.scaled_dot_product_attention


def own(name, **args):
    return {"name": f"{OWN}:{name}", "args": args}


@pytest.mark.parametrize(
    ("model", "data"),
    [
        pytest.param(own("Encoder", dropout=0.1), TEXT, marks=pytest.mark.extended),
        (own("Perceiver"), {"name": f"{OWN}:signals", "batch_size": 3}),
    ],
    ids=["encoder layers", "unequal lengths"],
)
@pytest.mark.slow
def test_an_unchanged_model_is_ranked_and_a_wrong_backend_is_wrong(model, data, tmp_path):
    sweep = {"attention": ["sdpa", "naive", "honest", "halved"], "add": [{"attention": "naive", "compile": WHOLE}]}
    (tmp_path / "halved.py").write_text(HALVED)
    results = tiny_run(tmp_path / "run", model=model, data=data, plugins=[FAULTS, tmp_path / "halved.py"], sweep=sweep)
    assert [cell.status for cell in results.cells] == ["ok", "ok", "ok", "wrong", "ok"]
    assert results.cells[1].kernels == results.cells[4].kernels == []
    metrics = results.cells[0].metrics
    assert metrics.tokens_per_s / metrics.it_per_s == pytest.approx(96 if data is TEXT else 15)


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_calls_that_a_gradient_passes_through_have_a_backward_pass(reentrant, tmp_path):
    workload = workload_of(tmp_path, model=own("Distilled", reentrant=reentrant), data=TEXT, attention="naive")
    counts = Counter()
    for call in workload.attention_calls():
        counts[call.problem.backward] += call.count
    assert counts == {False: 3, True: 3}


HALVED = """
import torch.nn.functional as F
from attnbench.attention import register

@register("halved", supports={"cross", "dropout"})
def halved(q, k, v, plan):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, dropout_p=plan.dropout, scale=plan.scale / 2).transpose(1, 2)
"""


@pytest.mark.slow
def test_a_lightning_module_keeps_its_step_and_its_optimizer_and_args_are_swept(tmp_path):
    (cell,) = tiny_run(tmp_path / "lit", model=own("Lit"), compile=WHOLE).cells
    assert cell.metrics.memory_split_bytes["optimizer"] == cell.metrics.memory_split_bytes["gradients"]
    cells = tiny_run(tmp_path / "swept", model=own("Decoder"), sweep={"model.args.how": ["module", "sdpa"]}).cells
    assert [cell.trials[0].slots / len(cell.trials[0].step_ms) for cell in cells] == [2 * 64, 2 * 64]
    assert cells[0].group != cells[1].group


@pytest.mark.parametrize(
    ("model", "batching"),
    [(own("Encoder"), "padded"), (own("Decoder"), "packed"), (own("Decoder", how="sdpa"), "padded")],
)
@pytest.mark.parametrize("backend", ["sdpa", "naive", "flex", "xformers", "flash_attn"])
@pytest.mark.slow
def test_unequal_lengths_compile_whole(model, batching, backend, device, tmp_path):
    installed(backend, device)
    data = TEXT | {"batching": batching}
    workload = workload_of(tmp_path, device, model=model, data=data, compile=WHOLE, attention=backend)
    if backend == "flash_attn" and model == own("Encoder"):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="a mask tensor is read on the host"):
            prepare_workload(workload)
        return
    prepared = prepare_workload(workload)
    assert prepared.compile.failed_guards == []
    assert prepared.check.model > 0, "the model was compared with itself"


@pytest.mark.slow
@pytest.mark.extended
def test_shapes_that_change_become_dynamic(tmp_path):
    data = {"name": f"{OWN}:signals", "args": {"lengths": list(range(20, 30))}}
    record = prepare_workload(workload_of(tmp_path, model=own("Perceiver"), data=data, compile=WHOLE)).compile
    assert (record.graph_breaks, record.recompiles) == (0, 1)


@pytest.mark.parametrize("backend", ["sdpa", "flash_attn", "xformers", "torch_varlen", "flex"])
@pytest.mark.slow
def test_flash_attn_calls_go_to_the_backend(backend, device, tmp_path):
    installed(backend, device)
    config = {"model": f"{FLASH}:Flash", "data": f"{FLASH}:documents", "compile": "aot_eager"}
    workload = workload_of(tmp_path, device, **config, attention=backend)
    assert [sorted(problem.features) for problem in workload.problems()] == [["causal", "window"], ["causal", "packed"]]
    prepared = prepare_workload(workload)
    assert prepared.check.model > 0, "the model was compared with itself"
    assert (prepared.compile.graph_breaks > 0) == (backend in ("sdpa", "flex")), (
        "only they need the lengths on the host"
    )


def test_a_soft_cap_in_a_flash_attn_call_goes_only_to_a_backend_that_has_one(tmp_path):
    config = {"model": {"name": f"{FLASH}:Flash", "args": {"softcap": 30.0}}, "data": f"{FLASH}:documents"}
    assert workload_of(tmp_path, **config, attention="naive").problems()[0].pattern.softcap == 30
    with pytest.raises(UnavailableError, match="soft cap"):
        workload_of(tmp_path, **config)


def test_flash_attn_aligns_a_causal_mask_to_the_last_query():
    q, k, v = torch.randn(2, 3, 2, 8), torch.randn(2, 7, 2, 8), torch.randn(2, 7, 2, 8)
    ours = flash_routes._dense(Router(get_backend("naive")), q, k, v, causal=True)
    mask = torch.ones(3, 7, dtype=torch.bool).tril(4)
    torch.testing.assert_close(ours, real_sdpa(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2))


@pytest.mark.parametrize("backend", ["sdpa", "naive"])
@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        ([(5, 8), (7, 8), (7, 4)], None, {}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], torch.randn(3, 5, 7), {"scale": 0.2}),
        ([(2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (2, 3, 4, 7, 8)], torch.rand(3, 1, 5, 7) > 0.3, {}),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], None, {"enable_gqa": True, "is_causal": True}),
        ([(2, 4, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)], torch.full((5, 7), float("-inf")).triu(), {}),
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)], causal_lower_right(5, 7), {}),
    ],
    ids=["2D", "3D", "5D", "grouped", "broadcast, with a blind row", "lower right"],
)
def test_the_stand_in_takes_what_sdpa_takes(shapes, mask, options, backend):
    q, k, v = map(torch.randn, shapes)
    expected = scaled_dot_product_attention(q, k, v, mask, **options)
    redirect_to(Router(get_backend(backend)))
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, mask, **options), expected)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (own("Decoder", how="without attention"), TEXT, "no attention call reached a backend.*It must call"),
        (own("Decoder", how="logits"), TEXT, r"must return its loss.*shape \[2, 48, 100\]"),
        (own("Decoder", how="sdpa"), TEXT | {"batching": "packed"}, "would attend across packed documents"),
        (own("Perceiver"), TEXT, r"called as model\(\*\*batch\), and a batch holds input_ids, labels"),
        (own("LogsItsRate"), TEXT, "training_step uses the Trainer"),
        (own("Decodr"), TEXT, 'no function "Decodr". Did you mean "Decoder"'),
        (own("Decoder", hwo=1), TEXT, "model.args: Decoder.* unexpected keyword argument 'hwo'"),
        (own("signals", batch_size=1), TEXT, "must return an nn.Module"),
        (own("Perceiver"), {"name": f"{OWN}:signals", "seq_len": 9}, "data.seq_len: signals has no such parameter"),
        (own("Perceiver"), {"name": f"{OWN}:Perceiver"}, "must return an iterable of dicts"),
    ],
)
def test_what_cannot_be_used_says_why(model, data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        accepted_backend(workload_of(tmp_path, model=model, data=data))


@pytest.mark.slow
def test_a_model_without_a_redirected_call_ends_the_run(tmp_path):
    with pytest.raises(InputError, match="no attention call"):
        by_backend(tiny_run(tmp_path / "run", model=own("Decoder", how="without attention")))
    assert not (tmp_path / "run").exists()


def test_a_file_in_a_package_can_import_relatively(tmp_path):
    (tmp_path / "models/nets").mkdir(parents=True)
    (tmp_path / "models/__init__.py").touch()
    (tmp_path / "models/parts.py").write_text(OWN.read_text())
    (tmp_path / "models/nets/mine.py").write_text("from ..parts import Decoder as build")
    assert workload_of(tmp_path, model=f"{tmp_path}/models/nets/mine.py:build", data=TEXT).problems()


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_file_takes_an_installed_packages_name_only_for_a_file_beside_it(is_imported, tmp_path, monkeypatch):
    name = f"popular_{is_imported}"
    for folder in ("installed", "mine"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text(f"WHOSE = {folder!r}")
    (tmp_path / "mine/model.py").write_text(f"from {name} import WHOSE" if is_imported else "import torch")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    assert run_file(tmp_path / f"mine/{name}.py").WHOSE == "mine"
    assert ("mine" if is_imported else "installed") == import_module(name).WHOSE


def test_the_module_by_itself_takes_lengths_and_survives_copying():
    module, (q, k, v) = Attention(Pattern(causal=True)), torch.randn(3, 1, 9, 2, 8)
    use(module, "naive")
    together = module(q, k, v, lengths=Lengths.packed([[4, 5]], 9))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.router.backend.name == "naive"
        torch.testing.assert_close(twin(q[:, 4:], k[:, 4:], v[:, 4:]), together[:, 4:])
