"""What looks into a backend must work with every one."""

import pytest
import torch

from attnbench.attention.backends.naive import Naive
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Call, Problem
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.hazards import layout_copies
from tests.helpers import accepting, installed, workload_of

TEXT = {"batch_size": 2, "seq_len": 256}
VIDEO = {"name": "video", "grid": [4, 8, 8]}


@pytest.mark.parametrize(
    ("name", "model", "data"),
    [
        *((name, {"name": "gpt2"}, TEXT) for name in ("sdpa_efficient", "flex", "flash_attn", "xformers")),
        *((name, {"name": "gpt2"}, TEXT | {"batching": "padded"}) for name in ("sdpa", "torch_varlen", "xformers")),
        ("nested", {"name": "t5", "position": "none"}, TEXT | {"batching": "padded"}),
        *((name, {"name": "t5"}, TEXT) for name in ("sdpa", "flex", "xformers")),
        *((name, VIDEO, {"batch_size": 2}) for name in ("natten", "flex", "naive")),
        *((name, {"name": "performer"}, TEXT) for name in ("linear_chunked", "fast_transformers")),
    ],
)
def test_attention_is_timed_and_its_copies_are_found(name, model, data, device, tmp_path):
    installed(name, device)
    workload = workload_of(tmp_path, device, model={"preset": "tiny"} | model, data=data, attention=name)
    backend = accepting(name, workload.problems()[0])
    copies = layout_copies(backend, workload.calls(workload.batches(0)[0]))
    assert copies or name != "nested"
    assert not copies or name not in ("flash_attn", "flex")
    assert (timer := AttentionTimer(workload)).measure().get("attention_backward_ms"), timer.failure


@pytest.mark.parametrize(("model", "bindings"), [("gpt2", 0), ("t5", 1)])
def test_a_call_counts_once_a_layer_and_a_shared_bias_once_a_pass(model, bindings, tmp_path, monkeypatch):
    """With a clock on which the backend's call takes 5 ms, and binding 2."""
    now = [0.0]

    def taking(seconds, method):
        def timed(*arguments):
            now[0] += seconds
            return method(*arguments)

        return timed

    monkeypatch.setattr("attnbench.loop.phases.timed_seconds", lambda: now[0])
    monkeypatch.setattr(Naive, "call", taking(0.005, Naive.call))
    monkeypatch.setattr(Naive, "bind", taking(0.002, Naive.bind))
    config = {"model": {"name": model, "preset": "tiny", "layers": 3}, "data": TEXT, "train": {"accumulate": 2}}
    times = AttentionTimer(workload_of(tmp_path, **config, attention="naive")).measure()
    forward, backward = times["attention_forward_ms"], times["attention_backward_ms"]
    assert (forward, backward) == (pytest.approx(2 * (3 * 5 + bindings * 2)), 0)


@pytest.mark.slow
def test_many_kinds_of_call_do_not_reach_the_recompile_limit(tmp_path, monkeypatch):
    workload = workload_of(
        tmp_path, model={"name": "gpt2", "preset": "tiny"}, compile={"mode": "aot_eager", "fullgraph": True}
    )
    problems = [Problem(Pattern(scale=1 / n, causal=True), 1, 1, 8, 8) for n in range(1, 4)]
    monkeypatch.setattr(workload, "attention_calls", lambda: [Call(x, Lengths.fixed(1, 4)) for x in problems])
    with torch._dynamo.config.patch(recompile_limit=1):
        timer = AttentionTimer(workload)
        assert ("attention_forward_ms" in timer.measure(), timer.failure) == (True, None)


@pytest.mark.parametrize(("measured", "kept"), [([30, 5], 5), ([30, 30, 30], None)])
def test_a_time_that_exceeds_its_whole_pass_is_taken_again_or_left_out(measured, kept, tmp_path):
    timer = AttentionTimer(workload_of(tmp_path, model={"name": "gpt2", "preset": "tiny"}), calls=[])
    timer.measure = iter({"attention_forward_ms": ms} for ms in measured).__next__
    assert timer.measure_within({"forward": 16}).get("attention_forward_ms") == kept


def timer_whose_threads_share_a_core(tmp_path, monkeypatch, seconds):
    """A call takes 1 ms. In the first seconds it takes 100 ms, and waits for a core for half of them."""
    config = {"model": {"name": "gpt2", "preset": "tiny", "layers": 1}, "data": {"batch_size": 1, "seq_len": 16}}
    timer = AttentionTimer(workload_of(tmp_path, **config, attention="naive"))
    clock, call = {"now": 0.0, "waited": 0.0}, Naive.call

    def timed(*arguments):
        is_shared = clock["now"] < seconds
        clock["now"] += 0.1 if is_shared else 0.001
        clock["waited"] += 0.05 * is_shared
        return call(*arguments)

    monkeypatch.setattr(Naive, "call", timed)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("attnbench.loop.phases.timed_seconds", lambda: clock["now"])
    monkeypatch.setattr("attnbench.profiling.attention_time.seconds_without_a_core", lambda: clock["waited"])
    return timer


def test_a_time_that_waited_for_a_core_is_taken_again(tmp_path, monkeypatch):
    assert timer_whose_threads_share_a_core(tmp_path, monkeypatch, seconds=2).alone().ms == pytest.approx(1)


def test_on_cores_that_stay_taken_attention_has_no_time(tmp_path, monkeypatch):
    timer = timer_whose_threads_share_a_core(tmp_path, monkeypatch, seconds=1000)
    assert timer.alone() is None
    assert (timer.measure_within({"forward": 1000}), timer.failure) == ({}, "other work kept taking the cores")
