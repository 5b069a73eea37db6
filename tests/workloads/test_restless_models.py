"""Own models that keep state, vary from pass to pass, or take gradients themselves."""

from functools import partial
from pathlib import Path

import pytest
import torch

from attnbench import generators
from attnbench.attention.backend import UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check import WrongError
from attnbench.fit import checkpoint
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.user_code import run_file
from attnbench.verify.model_check import candidate_of, check_live_calls, check_model, gradients
from attnbench.verify.prepare import prepare_workload
from tests.helpers import ROOT, tiny_fit, workload_of

MODELS = Path(__file__).with_name("restless_models.py")
KERNELS = ROOT / "tests/script/scripts/faulty_backends.py"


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
    before = generators.fingerprint()
    made.attention_calls()
    assert generators.fingerprint() == before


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


@pytest.mark.parametrize("name", ["RememberingInABuffer", "Annealing"])
def test_state_is_put_back_so_that_the_tolerance_stays_tight(name, workload):
    assert prepare_workload(workload(name)).check.model < 0.3


def test_state_that_cannot_be_put_back_does_not_blind_the_check(workload):
    class SlightlyOff(Naive):
        def call(self, q, k, v, plan):
            return super().call(q, k, v, plan) * 1.001

    made = workload("OwnGenerator")
    assert check_model(made, candidate_of(made, made.batches(0)[0])) < 1
    made.backend = SlightlyOff()
    made.use(made.backend)
    with pytest.raises(WrongError, match="of attention call 1 is off"):
        check_model(made, candidate_of(made, made.batches(0)[0]))


def test_a_cached_table_follows_into_fp32_and_counts_in_no_step(workload):
    assert prepare_workload(made := workload("Caching", precision="bf16-true")).check.model < 1
    assert flops(made) == flops(workload("Plain")) + 2 * 3 * 24 * 32 * 32


def test_three_passes_without_gradients_count_as_one_trained_pass(workload):
    assert flops(workload("SelfTaught")) == pytest.approx(2 * flops(workload("Plain")))


def test_changing_shapes_leave_no_weight_unused(workload):
    assert not workload("Cropping").has_unused_weights()


def test_a_transformers_model_with_layerdrop_says_why_it_has_no_mfu(tmp_path):
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 16, "num_attention_heads": 2, "vocab_size": 256}
    model = {"name": "hf", "id": "opt", "args": sizes | {"num_hidden_layers": 3, "layerdrop": 0.5}}
    assert "has no MFU" in workload_of(tmp_path, model=model, data={"batch_size": 1, "seq_len": 8}).notes()[0]


@pytest.mark.slow
def test_fit_starts_from_the_model_as_it_was_built_and_resumes_exactly(tmp_path):
    def fitted(name, **train):
        train |= {"warmup": 3, "validate_every": 3}
        config = {"model": f"{MODELS}:Tallying", "data": {"batch_size": 3, "seq_len": 24}, "train": train}
        tiny_fit(tmp_path / name, **config)
        return checkpoint.load(tmp_path / name / "training/checkpoint.pt")

    whole, _ = fitted("whole", steps=6), fitted("half", steps=3)
    resumed = fitted("resumed", steps=6, resume=tmp_path / "half/training/checkpoint.pt")
    assert (whole["model"]["in_a_parameter"], whole["model"]["in_a_buffer"].tolist()) == (6, [6, 6])
    assert resumed["history"]["losses"] == whole["history"]["losses"]
