"""The operator alone, forward passes, and the largest batch."""

import pytest

from attnbench.attention.registry import get_backend
from attnbench.report.table import tables
from attnbench.runner.batch_size import largest
from attnbench.verify.calls import CheckAfterWindow
from attnbench.verify.prepare import prepare_workload
from tests.helpers import FAULTS, by_backend, tiny_run, workload_of

OP = {"model": None, "op": {"heads": 2, "causal": True}}


@pytest.mark.slow
def test_the_operator_in_each_pass_with_its_flops(device, tmp_path):
    sweep = {"pass": ["forward", "backward", "both"], "add": [{"pass": "backward", "compile": "aot_eager"}]}
    results = tiny_run(tmp_path, **OP, device=device.type, sweep=sweep)
    forward = 2 * 2 * (64 * 65 // 2) * 4 * 64
    flops = [cell.metrics.tflops * 1e12 / cell.metrics.it_per_s for cell in results.cells]
    assert flops == pytest.approx([forward, 2 * forward, 3 * forward, 2 * forward])
    phases = [set(cell.profile.phases_ms) - {"data"} for cell in results.cells[:3]]
    assert phases == [{"forward"}, {"backward"}, {"forward", "backward"}]
    assert ("launch ms" in tables(results)[0].figure_headings) == (device.type == "cuda")
    assert tables(results)[0].title.startswith("operator, 2 heads × 64 · op.causal=true · 2 × 64 tokens")


@pytest.mark.parametrize(
    ("op", "data"),
    [
        ({"q_len": 1, "kv_heads": 1, "v_head_dim": 32}, {"seq_len": 50}),
        ({"bias": "t5", "scale": 1}, {"seq_len": 50, "batching": "padded"}),
        ({"bias": "dense", "mask": True, "dropout": 0.1}, {"seq_len": 50}),
        ({"window": 5}, {"seq_len": 50, "batching": "packed", "name": "text"}),
        ({"score": "linear", "causal": True}, {"seq_len": 50}),
        ({"grid": [3, 4, 5], "kernel_size": 3, "causal": [True, False, False]}, {}),
    ],
)
def test_the_operator_takes_any_pattern(op, data, tmp_path):
    workload = workload_of(tmp_path, op={"heads": 2} | op, data={"batch_size": 2} | data, attention="naive")
    assert prepare_workload(workload).check.operator > 0
    assert len({batch.tensors["q"].data_ptr() for batch in workload.sets}) > 1


@pytest.mark.slow
def test_a_forward_pass_needs_no_gradient_and_is_checked_on_the_models_own_values(tmp_path):
    sweep = {"attention": ["k_detached", "causal_ignored", "flat_on_small_inputs"]}
    cells = by_backend(tiny_run(tmp_path, **{"pass": "forward"}, plugins=[FAULTS], sweep=sweep))
    assert [cell.status for cell in cells.values()] == ["ok", "wrong", "wrong"]
    assert "in the model, the output of attention call 1" in cells["flat_on_small_inputs"].reason
    split = cells["k_detached"].metrics.memory_split_bytes
    assert split["gradients"] == split["optimizer"] == 0


@pytest.mark.parametrize("limit", [1, 2, 7, 100, 3333])
@pytest.mark.parametrize("usable", [1.0, 0.8])
def test_the_search_finds_the_largest_size_in_few_tries(limit, usable):
    tried = []

    def peak(rows):
        tried.append(rows)
        return 500 + 10 * rows if rows <= limit else None

    assert largest(peak, round((505 + 10 * limit) / usable)) == limit
    assert len(tried) == len(set(tried)) <= (7 if usable == 1 else 22)


@pytest.mark.slow
@pytest.mark.extended
def test_the_largest_batch_under_a_memory_limit(device, tmp_path):
    limit = (40 if device.type == "cpu" else 300) << 20
    config = {"memory_limit": limit, "device": device.type, "attention": "naive"}
    data = {"seq_len": 256 if device.type == "cpu" else 1024}
    results = tiny_run(tmp_path / "max", **config, data=data | {"batch_size": "max"})
    (cell,) = results.cells
    assert cell.batch_size > 1
    assert cell.metrics.peak_memory_bytes <= limit
    assert tables(results)[0].rows[0].labels[-1] == str(cell.batch_size)
    (larger,) = tiny_run(tmp_path / "more", **config, data=data | {"batch_size": cell.batch_size + 1}).cells
    assert larger.status == "oom"


@pytest.mark.parametrize(
    "what", [{"op": {"heads": 2}}, {"model": {"name": "gpt2", "preset": "tiny"}}], ids=["op", "model"]
)
def test_a_trial_loads_the_library_before_its_first_call(what, tmp_path, monkeypatch):
    events, naive = [], type(get_backend("naive"))
    call = naive.call
    monkeypatch.setattr(naive, "load", lambda self: events.append("load"))
    monkeypatch.setattr(naive, "call", lambda *given: events.append("call") or call(*given))
    workload = workload_of(tmp_path, **what, attention="naive", data={"batch_size": 1, "seq_len": 16})
    CheckAfterWindow(workload, first=True).warm_up()
    assert (events[0], events[-1]) == ("load", "call")
