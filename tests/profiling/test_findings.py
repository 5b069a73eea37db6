"""Each kind of finding is raised by its planted cause, with its line, and not by the clean twin."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from attnbench.attention import Lengths, Pattern, register
from attnbench.attention.backend import Limits, UnavailableError
from attnbench.attention.problem import Call, Problem
from attnbench.attention.registry import get_backend, known_backends
from attnbench.report.explanations import chief_findings
from attnbench.results.record import Causes, CodeEvent, Copy, Power, Profile
from attnbench.results.summary import summarise
from attnbench.verify.causes import causes_of, causes_of_own_calls, size_limits_as_refusals
from tests.helpers import QUICK, ROOT, by_backend, tiny_run, workload_of
from tests.results.made_up import timed

CAUSES = Path(__file__).with_name("causes.py")
ONE_LAYER = {"name": "gpt2", "preset": "tiny", "layers": 1}


def line(comment):
    lines = CAUSES.read_text().splitlines()
    return f"causes.py:{next(n for n, text in enumerate(lines, 1) if text.endswith(f'# {comment}'))}"


def said(cell, kind):
    assert cell.status == "ok", cell.reason
    return " | ".join(finding.message for finding in cell.findings if finding.kind == kind)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cells(request, tmp_path_factory):
    sweep = {"attention": ["clean", "sdpa", "syncs", "copies", "sinks_to_math"]}
    config = {"plugins": [CAUSES], "sweep": sweep, "device": request.param, "measure": QUICK | {"trace": True}}
    folder = tmp_path_factory.mktemp("run")
    found = by_backend(tiny_run(folder, **config))
    assert '"phase: backward"' in (folder / "traces" / f"{found['clean'].id}.json").read_text()
    return found


@pytest.mark.parametrize(
    ("backend", "kind", "evidence"),
    [
        ("syncs", "host_sync", f"2 host syncs a .*, at {line('syncs')} "),
        ("copies", "layout_copy", f"copied 2 times a forward pass .*, at {line('copies')}"),
        ("sinks_to_math", "fallback", "SDPA ran its unfused math kernel"),
        ("sdpa", "same_kernel", "kernels as clean"),
    ],
)
@pytest.mark.slow
def test_a_backends_fault(cells, backend, kind, evidence):
    assert re.search(evidence, said(cells[backend], kind))
    assert not said(cells["clean"], kind)


@pytest.mark.slow
def test_a_profile_splits_the_step(cells):
    profile = cells["clean"].profile
    assert profile.phases_ms.keys() >= {"forward", "backward", "optimizer"}
    assert profile.attention_share is not None
    assert bool(said(cells["clean"], "launch_bound")) == bool(profile.launches), "a tiny model cannot keep a GPU busy"
    assert {"blocks.*.attention", "blocks.*.mlp"} <= profile.module_shares.keys()
    assert sum(profile.module_shares.values()) == pytest.approx(1)


def test_a_built_in_backends_copies_name_no_line_of_ours():
    results = timed({"sdpa": 100})
    results.cells[0].copies = [Copy(where="sdpa.py:182", count=3, bytes=2**20)]
    summarise(results)
    assert said(results.cells[0], "layout_copy").endswith("(1.00 MiB), by the backend")


def test_a_stall_is_a_step_far_above_the_median():
    results = timed({"stalls": 100, "even": 100})
    results.cells[0].trials[0].step_ms[3] = 500
    summarise(results)
    assert said(results.cells[0], "stall").startswith("1 step took up to 500 ms, against a median of 10")
    assert not said(results.cells[1], "stall")


@pytest.mark.parametrize(("attention_ms", "words"), [(1.0, "attention is 10% of the step, so no kernel"), (6.0, "")])
def test_a_small_share_of_attention_bounds_the_gain(attention_ms, words):
    results = timed({"cell": 100})
    halves = {"attention_forward_ms": attention_ms / 2, "attention_backward_ms": attention_ms / 2}
    results.cells[0].profile = Profile(phases_ms={"forward": 10.0}, **halves)
    summarise(results)
    assert said(results.cells[0], "attention_share")[:42] == words


@pytest.mark.slow
def test_padding(tmp_path):
    data = {"batch_size": 2, "seq_len": 64, "batching": "padded"}
    wasteful, full = tiny_run(tmp_path, data=data, sweep={"data.lengths": [[16], [64]]}).cells
    assert said(wasteful, "padding_waste").startswith("75% of a batch's places")
    assert not said(full, "padding_waste")


@pytest.mark.slow
def test_the_loaders_time_is_counted(tmp_path):
    config = {"model": f"{CAUSES}:Model", "data": {"name": f"{CAUSES}:batches", "args": {"sleep": 0.05}}}
    ((trial,),) = (cell.trials for cell in tiny_run(tmp_path, **config).cells)
    assert 0.05 * (len(trial.step_ms) - 1) <= trial.data_seconds < trial.seconds  # a sleep is never shorter than asked


@pytest.mark.parametrize(("data_seconds", "words"), [(0.05, "the loader takes 5.00 ms, 50% of the step"), (0.001, "")])
def test_a_slow_loader(data_seconds, words):
    results = timed({"cell": 100})
    for trial in results.cells[0].trials:
        trial.data_seconds = data_seconds
    summarise(results)
    assert said(results.cells[0], "input_bound").partition(". Give")[0] == words


@pytest.mark.slow
@pytest.mark.extended
def test_a_graph_break_and_its_error_under_fullgraph(tmp_path):
    sweep = {"attention": ["clean", "breaks"], "add": [{"attention": "breaks", "compile.fullgraph": True}]}
    clean, broken, strict = tiny_run(
        tmp_path, model=ONE_LAYER, plugins=[CAUSES], compile="aot_eager", sweep=sweep
    ).cells
    assert said(broken, "graph_break").startswith(f"1 graph break, at {line('breaks')} (Failed to trace builtin")
    assert (said(clean, "graph_break"), clean.compile.fullgraph, broken.compile.fullgraph) == ("", True, False)
    assert strict.status == "compile_failed"
    assert "print" in strict.reason


@pytest.mark.slow
@pytest.mark.extended
def test_recompiles_and_the_return_to_eager(tmp_path):
    config = {"model": f"{CAUSES}:Model", "data": f"{CAUSES}:batches", "compile": "aot_eager"}
    names = [["even"], ["even", "odd"], list("abcdefghij")]
    clean, twice, endless = tiny_run(tmp_path, **config, sweep={"data.args.names": names}).cells
    assert said(twice, "recompile").startswith(f"1 recompile, at {line('recompiles')} (name == 'even')")
    assert not said(clean, "recompile") + said(clean, "fallback") + said(twice, "fallback")
    assert "runs the rest in eager mode" in said(endless, "fallback")


@pytest.mark.parametrize(("kernel_ms", "kind"), [(7.0, "input_bound"), (4.5, "launch_bound")])
def test_the_loader_is_blamed_only_for_most_of_a_gpus_wait(kernel_ms, kind):
    (cell,) = (results := timed({"cell": 100})).cells
    cell.profile = Profile(phases_ms={"forward": kernel_ms}, launch_ms=8.0, launches=200)
    for trial in cell.trials:
        trial.data_seconds = 0.21 * trial.seconds
    summarise(results)
    assert [finding.kind for finding in cell.findings] == [kind]


def test_the_terminal_names_the_slow_path_of_the_slowest_row():
    results = timed({"quick": 200, "slow": 8})
    for cell in results.cells:
        cell.causes = Causes(slow_paths=[f"{cell.config.attention}'s cause"])
    summarise(results)
    assert "slow's cause" in chief_findings(results)[0]


@pytest.mark.parametrize(("name", "dtype", "size"), [("sdpa", torch.bfloat16, 512), ("xformers", torch.float32, 64)])
def test_a_slow_path_is_not_answered_with_the_same_kernel_or_one_that_does_not_fit(name, dtype, size, monkeypatch):
    monkeypatch.setattr(Limits, "refuse_here", lambda *_: [])
    for kind in {type(backend) for backend in known_backends()}:
        monkeypatch.setattr(kind, "refuse", lambda *_: [])

    def causes(dtype, size):
        problem = Problem(Pattern(causal=True), 2, 2, size, size, dtype, torch.device("cuda", 0))
        return causes_of(get_backend(name), [Call(problem, Lengths.fixed(1, 64))])

    assert causes(dtype, size).slow_paths
    assert {"flex", "sdpa_efficient"}.isdisjoint(causes(dtype, size).fused)
    assert {"flex", "sdpa_efficient"} <= set(causes(torch.bfloat16, 64).fused)


def test_what_needs_a_gpu_to_plant():
    results = timed({"waits": 100, "busy": 100, "disturbed": 100})
    for cell, kernel_ms in zip(results.cells, (3.0, 9.5, 9.5), strict=True):
        cell.profile = Profile(phases_ms={"forward": kernel_ms}, launch_ms=9.0, launches=700)
    results.cells[2].trials[1].noise = "another job kept the GPU 60% busy"
    summarise(results)
    assert [[finding.kind for finding in cell.findings] for cell in results.cells] == [["launch_bound"], [], ["noisy"]]
    assert "works for 30% of the step, and the host takes 9.00 ms" in said(results.cells[0], "launch_bound")
    results.cells[0].profile.host_syncs = [CodeEvent(where="train.py:9", reason="a copy that blocks")]
    summarise(results)
    assert " ms" not in said(results.cells[0], "launch_bound")  # the time to launch then holds the waits


@pytest.mark.parametrize(("launch_ms", "kinds"), [(8.0, ["launch_bound"]), (3.0, [])])
def test_a_gpu_that_idles_a_little_is_the_hosts_fault_only_if_launching_takes_long(launch_ms, kinds):
    results = timed({"cell": 100})
    results.cells[0].profile = Profile(phases_ms={"forward": 8.5}, launch_ms=launch_ms, launches=700)
    summarise(results)
    assert [finding.kind for finding in results.cells[0].findings] == kinds


@pytest.mark.parametrize(
    ("kernel_ms", "launch_ms", "limits", "waits"),
    [
        (8.2, 7.0, ["power cap"], False),
        (8.2, 7.0, [], True),
        (8.2, 9.5, ["power cap"], True),
        (7, 6, ["power cap"], True),
    ],
)
def test_a_step_that_the_power_cap_stretches_is_not_blamed_on_the_host(kernel_ms, launch_ms, limits, waits):
    results = timed({"cell": 100, "leader": 160})
    cell, leader = results.cells
    cell.profile = Profile(phases_ms={"forward": kernel_ms}, launch_ms=launch_ms, launches=700)
    leader.profile = Profile(phases_ms={"forward": 6.2}, launch_ms=1.0, launches=700)
    for trial in cell.trials:
        trial.power = Power(watts=690, sm_mhz=1650, limited_by=limits)
    summarise(results)
    assert bool(said(cell, "launch_bound")) == ("waiting for the host" in said(cell, "gap")) == waits


PLANTED = """
import contextlib, sys, torch
from attnbench.loop.compile_log import CompileLog

def helper(x):
    if x.sum() > 0:
        x = x + 1
    return x

def model(x, name):
    x = helper(x.sin())
    print(end="")
    for _ in range(2):
        x = x.cos()
        torch._dynamo.graph_break()
    return x * len(name)

with CompileLog() if sys.argv[1:] else contextlib.nullcontext() as log:
    compiled = torch.compile(model, backend="eager")
    for size, name in [(2, "a"), (3, "a"), (4, "a"), (4, "bb")]:
        compiled(torch.ones(size), name)
if log:
    print(log.summary().graph_breaks, log.summary().recompiles)
"""


@pytest.mark.slow
@pytest.mark.extended
def test_counts_equal_torchs_own_logs(tmp_path):
    (script := tmp_path / "planted.py").write_text(PLANTED)

    def run(*arguments, **env):
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | env
        return subprocess.run([sys.executable, script, *arguments], env=env, capture_output=True, text=True, check=True)

    logged = run(TORCH_LOGS="graph_breaks,recompiles").stderr
    breaks, recompiles = set(re.findall(r"in user code at (\S+:\d+)", logged)), logged.count("Recompiling function")
    assert (len(breaks), recompiles > 1) == (3, True)
    assert run("ours").stdout.split() == [str(len(breaks)), str(recompiles)]


def test_attention_that_is_not_swapped_counts_in_the_share_and_bounds_no_gain():
    results = timed({"cell": 100})
    (cell,) = results.cells
    cell.not_swapped = [CodeEvent(where="mine.py:7", reason="written out", count=3)]
    cell.profile = Profile(
        phases_ms={"forward": 10.0}, attention_forward_ms=0.5, attention_backward_ms=0.5, not_swapped_ms=1
    )
    summarise(results)
    assert [finding.kind for finding in cell.findings] == ["not_swapped"]
    assert "3 attention calls a forward pass, about 10% of the step, at mine.py:7" in said(cell, "not_swapped")
    assert cell.profile.attention_share == pytest.approx(0.2)


@pytest.mark.slow
@pytest.mark.extended
def test_a_slow_plan_is_named_and_so_is_where_a_far_slower_row_loses(tmp_path):
    data = {"batch_size": 2, "seq_len": 64, "batching": "padded"}
    sweep = {"attention": ["clean", "plans_slowly"]}
    clean, slow = tiny_run(tmp_path, model=ONE_LAYER, data=data, plugins=[CAUSES], sweep=sweep).cells
    assert said(slow, "planning").startswith("planning attention for each batch takes")
    assert re.search(r"as slow as the fastest row \(clean\).* time in loading and planning", said(slow, "gap"))
    assert not said(clean, "gap")


@pytest.mark.slow
def test_a_recompile_limit_inside_a_library(tmp_path):
    config = {"model": f"{CAUSES}:Model", "data": f"{CAUSES}:growing_batches", "measure": QUICK | {"min_steps": 20}}
    (cell,) = tiny_run(tmp_path, **config, plugins=[CAUSES], attention="compiles_inside").cells
    assert said(cell, "recompile").startswith(f"the function at {line('meets the limit')} met the limit of 8")


@pytest.mark.parametrize(
    ("config", "kind", "evidence"),
    [
        (
            {"data": {"seq_len": 128, "batching": "packed", "lengths": [16]}},
            "mask_cost",
            "hides 88% .* attention=nested to skip",
        ),
        ({"op": {"heads": 1, "dropout": 0.1}}, "slow_path", "dropout rules out its fused kernel. Change that if"),
    ],
)
def test_what_the_calls_say(config, kind, evidence, tmp_path):
    results = timed({"planted": 10, "clean": 10})
    for cell, changes in zip(results.cells, (config, {}), strict=True):
        workload = workload_of(tmp_path, **{"op": {"heads": 1}, "data": {"seq_len": 128}} | changes)
        cell.causes = causes_of(workload.backend, workload.attention_calls())
    summarise(results)
    assert re.search(evidence, said(results.cells[0], kind))
    assert not results.cells[1].findings


@pytest.mark.parametrize(("supports", "share"), [({"packed"}, None), ({"packed", "mask"}, 16 / 128)])
def test_a_plugin_pays_for_a_dense_mask_only_if_it_gets_one(supports, share, monkeypatch):
    monkeypatch.setattr("attnbench.attention.registry._registered", {})
    register("mine", supports=supports)(lambda q, k, v, plan: v)
    call = Call(Problem(Pattern(), 1, 1, 8, 8, batching="packed"), Lengths.packed([[16] * 8], 128))
    assert causes_of(get_backend("mine"), [call]).visible_share == share


@pytest.mark.parametrize(("timed_pass", "is_said"), [("forward", False), ("both", True)])
def test_an_operator_is_not_told_that_it_loses_in_its_only_pass(timed_pass, is_said):
    results = timed({"cell": 100, "leader": 200}, {"model": None, "op": {"heads": 1}, "pass": timed_pass})
    for cell, ms in zip(results.cells, (10, 5), strict=True):
        cell.profile = Profile(phases_ms={"forward": ms})
    summarise(results)
    assert bool(said(results.cells[0], "gap")) == is_said


def test_advice_names_first_what_the_run_found_faster():
    results = timed({"masked": 10, "slower": 5, "faster": 20, "fastest": 30})
    others = ["slower", "not_run", "faster", "fastest"]
    results.cells[0].causes = Causes(visible_share=0.1, without_mask=others, slow_paths=["it pads"], fused=others)
    summarise(results)
    for kind in ("mask_cost", "slow_path"):
        assert "attention=fastest,faster,not_run" in said(results.cells[0], kind)


@pytest.mark.slow
def test_what_a_models_own_calls_say(tmp_path):
    expected = {
        "five dimensions": ("fallback", "since q has 5 dimensions and not 4. Change"),
        "channels first": ("fallback", "since the last dimension of q, k or v is not contiguous. Change"),
        "mask": ("mask_cost", "a dense mask hides 99%"),
        "expanded mask": ("slow_path", "turns the boolean mask into 1 × 2 × 512 × 512 floats"),
    }
    model, data = {"name": f"{ROOT}/tests/workloads/own_models.py:Awkward"}, {"batch_size": 1, "seq_len": 512}
    results = tiny_run(tmp_path, model=model, data=data, attention="as_is", sweep={"model.args.how": list(expected)})
    for cell, (kind, evidence) in zip(results.cells, expected.values(), strict=True):
        assert evidence in said(cell, kind)


@pytest.mark.slow
def test_flex_outside_the_compiler_and_a_sync_that_is_ours(tmp_path):
    model, sweep = {"name": f"{ROOT}/tests/workloads/own_models.py:Awkward"}, {"attention": ["sdpa"]}
    sweep |= {"model.args.how": ["flex", "varlen"], "add": [{"attention": "as_is", "model.args.how": "flex"}]}
    swapped, varlen, as_is = tiny_run(tmp_path, model=model, sweep=sweep, **{"pass": "forward"}).cells
    assert "flex_attention was called outside of torch.compile" in said(as_is, "fallback")
    assert not said(swapped, "fallback")
    assert re.match(r"1 host sync .*\(this backend gets cu_seqlens through the host\)", said(varlen, "host_sync"))


def test_transformers_own_window_is_a_dense_mask(tmp_path):
    args = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 256, "sliding_window": 8}
    model = {"name": "hf", "id": "mistral", "args": args | {"num_attention_heads": 2, "num_key_value_heads": 2}}
    workload = workload_of(tmp_path, model=model, data={"seq_len": 128})
    assert causes_of_own_calls(workload.calls_as_written()).visible_share == pytest.approx((128 * 8 - 28) / 128**2)


@pytest.mark.parametrize(("linear_speed", "words"), [(8, "softmax is 1.25× as fast on rows this short"), (12, "")])
def test_linear_attention_on_short_rows(linear_speed, words):
    config = {"model": "performer", "sweep": {"model.feature_map": ["softmax", "elu"]}}
    config["baseline"] = {"model.feature_map": "softmax"}
    results = timed(lambda cell: linear_speed if cell.model.feature_map == "elu" else 10, config)
    for cell in results.cells:
        cell.causes = Causes(linear=cell.config.model.feature_map == "elu")
    summarise(results)
    assert [said(cell, "gap").partition(". ")[0] for cell in results.cells] == ["", words]


@pytest.mark.parametrize(
    "message",
    ["CUDA error: invalid configuration argument", "Expected mha_graph.execute(handle, pack).is_good() to be true"],
)
@pytest.mark.parametrize(("rows", "error"), [(65_536, UnavailableError), (65_535, RuntimeError)])
def test_a_launch_with_too_many_rows_is_a_refusal(rows, error, message):
    call = Call(Problem(Pattern(), 1, 1, 8, 8), Lengths.fixed(rows, 1))
    with pytest.raises(error) as raised, size_limits_as_refusals(get_backend("sdpa"), [call]):
        raise RuntimeError(message)
    assert ("at most 65,535 rows" in str(raised.value)) == (error is UnavailableError)


@pytest.mark.parametrize("name", ["flash_attn_3", "xformers"])
def test_kernels_that_would_fail_silently_on_too_many_rows_refuse_them_in_the_plan(name, monkeypatch):
    monkeypatch.setattr("attnbench.attention.backends.xformers._row_mask", lambda plan: None)
    backend, problem = get_backend(name), Problem(Pattern(), 1, 1, 64, 64, torch.bfloat16)
    assert backend.plan(problem, Lengths.fixed(65_535, 8)).width == 8
    for lengths in (Lengths.fixed(65_536, 8), Lengths.packed([[2] * 65_536], 131_072)):
        with pytest.raises(UnavailableError, match="at most 65,535 rows"):
            backend.plan(replace(problem, batching=lengths.batching), lengths)


@pytest.mark.parametrize(("heads", "tokens", "found"), [(1024, 12, (1024, 12)), (128, 49, None), (256, 4096, None)])
def test_heads_and_tokens_that_seem_swapped(heads, tokens, found):
    call = Call(Problem(Pattern(), heads, heads, 8, 8), Lengths.fixed(2, tokens))
    assert causes_of(get_backend("sdpa"), [call]).swapped_axes == found


def test_a_busy_host_and_a_warm_up_that_never_settled():
    results = timed({"crowded": 100, "drifting": 100})
    for crowded, drifting in zip(*(cell.trials for cell in results.cells), strict=True):
        crowded.waiting_seconds, drifting.steady = 0.3 * crowded.seconds, False
    summarise(results)
    assert [[finding.kind for finding in cell.findings] for cell in results.cells] == [["busy_host"], ["unsettled"]]
