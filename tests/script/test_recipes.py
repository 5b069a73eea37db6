"""Scripts with teachers, sampling, gradient penalties and several optimizers, ranked and trained."""

import subprocess
import sys

import pytest

from attnbench.errors import InputError
from attnbench.report.advice import run_notes
from tests.helpers import by_backend
from tests.script.helpers import SCRIPTS, rank

pytestmark = pytest.mark.slow
KERNELS = str(SCRIPTS / "faulty_backends.py")


def recipe(name, steps=100_000):
    return [sys.executable, str(SCRIPTS / "recipes.py"), name, str(steps)]


def trained(name, backend=None):
    through = [sys.executable, "-m", "attnbench", "exec", backend, "--plugin", KERNELS, "--"] if backend else []
    return subprocess.run([*through, *recipe(name, 3)], capture_output=True, text=True, timeout=300)


def test_a_teachers_calls_are_checked_without_gradients_and_have_no_backward_pass():
    backends = "attention=slow_backward,wrong_without_gradients"
    cells = by_backend(rank(recipe("distillation"), backends, f"plugins={KERNELS}"))
    assert cells["wrong_without_gradients"].reason.startswith("without gradients, the output is off")
    assert 30 < cells["slow_backward"].profile.attention_backward_ms < 60  # one call's, and not four


@pytest.mark.extended
def test_steps_that_all_sample_are_all_timed():
    results = rank(recipe("sampling"), "attention=as_is", min_steps=20, seconds=0.001)
    (cell,) = results.cells
    assert (len(cell.trials[0].step_ms), cell.trials[0].left_out_ms) == (20, [])
    assert cell.metrics.step_ms > 2 * (1 + 1 + 6 + 11) / 4
    assert cell.profile.attention_share is None
    assert "another number of attention calls" in " ".join(run_notes(results))


@pytest.mark.extended
def test_a_gradient_penalty_needs_a_second_derivative():
    backends = "attention=naive,sdpa_flash,half_a_second_derivative"
    cells = by_backend(rank(recipe("gradient_penalty"), backends, f"plugins={KERNELS}"))
    assert [cell.status for cell in cells.values()] == ["ok", "ok", "unsupported", "unsupported"]
    assert "second derivative, and it has none" in cells["sdpa_flash"].reason
    assert "second derivative, and its own is off" in cells["half_a_second_derivative"].reason


@pytest.mark.extended
def test_a_batch_that_the_scaler_skips_does_not_double_a_step():
    (cell,) = rank(recipe("overflows"), "attention=as_is", min_steps=15).cells
    assert cell.batch.startswith("1 attention call a step")
    assert cell.metrics.tokens_per_s / cell.metrics.it_per_s == pytest.approx(2 * 32)
    assert min(cell.trials[0].left_out_ms) > 20


@pytest.mark.extended
def test_an_optimizer_that_joins_later_makes_no_steps_of_its_own():
    (cell,) = rank(recipe("late_discriminator"), "attention=as_is", min_steps=30).cells
    assert min(cell.trials[0].step_ms) > 10


@pytest.mark.extended
def test_queries_that_a_finite_mask_leaves_without_keys_make_no_backend_wrong():
    assert [cell.status for cell in rank(recipe("left_padding"), "attention=sdpa").cells] == ["ok", "ok"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "message"),
    [("retired_optimizer", "after 5 steps, one of the script's optimizers"), ("under_vmap", "transform of torch.func")],
)
def test_what_cannot_be_ranked_is_not_blamed_on_the_script(name, message):
    with pytest.raises(InputError, match=message):
        rank(recipe(name), "attention=as_is")


@pytest.mark.parametrize(
    ("name", "backend", "message"),
    [
        ("distillation", "ignores_strides", "ignores_strides is wrong: the output is off"),
        ("gradient_penalty", "half_a_second_derivative", "needs attention's second derivative"),
        pytest.param("distillation", "wrong_without_gradients", "without gradients, the", marks=pytest.mark.extended),
    ],
)
def test_exec_stops_a_backend_that_would_train_something_else(name, backend, message):
    stopped = trained(name, backend)
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert message in stopped.stderr


@pytest.mark.extended
@pytest.mark.parametrize("name", ["described", "gradient_penalty", "under_vmap"])
def test_exec_gives_the_scripts_own_loss(name):
    ours = trained(name, "naive")
    assert ours.returncode == 0, ours.stderr
    assert "attnbench" not in ours.stderr
    assert float(ours.stdout) == pytest.approx(float(trained(name).stdout), rel=1e-5)
