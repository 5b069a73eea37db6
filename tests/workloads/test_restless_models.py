"""Own models that keep state, vary from pass to pass, or take gradients themselves."""

from functools import partial
from pathlib import Path

import pytest
import torch

from attnbench import generators
from attnbench.attention.backend import UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check import WrongError
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.user_code import run_file
from attnbench.verify.model_check import check_live_calls, gradients
from attnbench.verify.prepare import prepare_workload
from tests.helpers import ROOT, workload_of

MODELS = Path(__file__).with_name("restless_models.py")
KERNELS = ROOT / "tests/script/scripts/kernels.py"


@pytest.fixture
def workload(tmp_path):
    run_file(KERNELS)

    def make(name, args=None, **config):
        model, data = {"name": f"{MODELS}:{name}", "args": args or {}}, {"batch_size": 3, "seq_len": 24}
        config = {"attention": "naive", "precision": "32-true", "plugins": [KERNELS]} | config
        return workload_of(tmp_path, model=model, data=data, **config)

    return make


def flops(workload):
    return workload.flops(workload.batches(0)[0].lengths)


@pytest.mark.parametrize("name", ["Penalty", "Forces", "Adversarial", "LayerDrop", "Recycling", "Remembering"])
def test_a_right_backend_passes_and_gets_no_mfu(name, workload):
    assert prepare_workload(made := workload(name)).check.model < 1
    assert flops(made) is None


def test_dropout_alone_is_no_variation(workload):
    assert flops(made := workload("Plain", {"dropout": 0.1})) == flops(workload("Plain")) > 0
    assert not made.notes()


@pytest.mark.parametrize("attention", ["sdpa", "half_a_second_derivative"])
def test_only_a_second_derivative_that_is_trained_on_is_required(attention, workload):
    assert prepare_workload(workload("Adversarial", attention=attention)).check.model < 1
    with pytest.raises(UnavailableError, match="needs attention's second derivative"):
        prepare_workload(workload("Penalty", attention=attention))


def test_attention_is_not_timed_without_the_second_derivative_that_the_step_holds(workload):
    assert "second derivative" in AttentionTimer(workload("Penalty")).failure
    assert AttentionTimer(workload("Adversarial")).measure()["attention_backward_ms"] > 0


def test_live_calls_that_are_differentiated_twice_are_compared_fairly(workload):
    made = workload("Penalty")
    assert check_live_calls(made, Naive(), partial(gradients, made, [(made.batches(0)[0], 1.0)])) < 1


def test_calls_that_only_some_passes_make_are_counted_and_checked(workload):
    assert {call.problem.backward: call.count for call in workload("Recycling").attention_calls()} == {
        True: 4,
        False: 2,
    }
    with pytest.raises(WrongError, match="without gradients"):
        prepare_workload(workload("Recycling", attention="wrong_without_gradients"))


def test_every_row_of_a_model_that_skips_layers_counts_the_same_calls(workload):
    (first,), (second,) = (workload("LayerDrop", attention=name).attention_calls() for name in ("naive", "sdpa"))
    assert first.count == second.count == pytest.approx(2.5, abs=0.45)
    assert "differs from one forward pass to the next" in workload("LayerDrop").notes()[0]


def test_counting_them_leaves_the_random_state_alone(workload):
    made = workload("LayerDrop")
    assert made.has_unused_weights()
    before = generators.host_fingerprint()
    made.attention_calls()
    assert generators.host_fingerprint() == before


def test_the_seed_holds_for_numpy_too(workload):
    first, again, other = (workload("Plain", train={"seed": seed}).module.shift for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_blocks_stay_compiled_after_a_pass_that_is_undone(workload):
    made = workload("Plain", compile={"mode": "aot_eager", "scope": "block"})
    made.use(made.backend)
    assert not made.has_unused_weights()
    assert all(block._compiled_call_impl for block in made.module.blocks)


def test_torch_func_is_refused(workload):
    with pytest.raises(UnavailableError, match=r"inside a transform of torch\.func"):
        prepare_workload(workload("Mapped"))
