"""Fused Adam with its counts of steps apart from the script's, as on a GPU."""

import copy

import pytest
import torch

from attnbench.attention.backend import UnavailableError
from attnbench.changes.adam import ADAM, CountsOfSteps


def update(counts, weights, steps):
    with counts.for_an_update(weights, steps) as copies:
        seen = [float(x) for x in copies]
        torch._foreach_add_(copies, 1)
    return seen, copies


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_the_copies_are_kept_until_the_script_changes_its_counts(dtype):
    counts, weights = CountsOfSteps(), [torch.zeros(2), torch.zeros(2)]
    steps = [torch.tensor(3, dtype=dtype), torch.tensor(5, dtype=dtype)]
    (first, copies), (second, again) = (update(counts, weights, steps) for _ in range(2))
    assert (first, second, again is copies, copies[0].dtype) == ([3, 5], [4, 6], True, torch.float32)
    steps[1].data.zero_()
    assert update(counts, weights, steps)[0] == [5, 0]
    assert update(counts, weights[:1], steps[:1])[0] == [6]
    assert update(counts, weights, steps)[0] == [7, 1]
    assert [(float(x), x.dtype, x.untyped_storage().nbytes()) for x in steps] == [
        (n, dtype, dtype.itemsize) for n in (8, 2)
    ]


def test_counts_that_move_are_raised_in_their_new_place():
    counts, weights, steps = CountsOfSteps(), [torch.zeros(2)], [torch.tensor(3.0)]
    update(counts, weights, steps)
    earlier, steps[0] = steps[0], steps[0].clone()
    update(counts, weights, steps)
    steps[0].data = steps[0].double()
    update(counts, weights, steps)
    steps[0].share_memory_()
    assert (update(counts, weights, steps)[0], float(steps[0]), float(earlier)) == ([6], 7, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_counts_that_would_stall_in_the_script_are_refused(dtype):
    with pytest.raises(UnavailableError, match="fewer bits"):
        update(CountsOfSteps(), [torch.zeros(2)], [torch.tensor(3, dtype=dtype)])


def test_an_update_that_fails_leaves_no_wrong_count():
    counts, weights, steps = CountsOfSteps(), [torch.zeros(2)], [torch.tensor(3.0)]
    update(counts, weights, steps)

    def fail():
        with counts.for_an_update(weights, steps) as copies:
            copies[0] += 1
            raise MemoryError

    with pytest.raises(MemoryError):
        fail()
    assert update(counts, weights, steps)[0] == [4]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "settings", "last_dtype"),
    [
        (torch.optim.AdamW, {}, torch.float32),
        (torch.optim.AdamW, {"amsgrad": True, "betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.5}, torch.float32),
        (torch.optim.Adam, {"maximize": True, "weight_decay": 0.5}, torch.float32),
        (torch.optim.Adam, {"decoupled_weight_decay": True, "weight_decay": 0.5}, torch.float32),
        (torch.optim.AdamW, {"lr": torch.tensor(0.2), "foreach": False}, torch.float32),
        (torch.optim.AdamW, {}, torch.float64),
    ],
)
def test_it_trains_as_the_script_does_through_a_rollback_and_weights_without_gradients(
    kind, settings, last_dtype, device
):
    def train():
        torch.manual_seed(0)
        weights = [
            torch.randn(8, device=device, dtype=x, requires_grad=True) for x in [torch.float32] * 3 + [last_dtype]
        ]
        optimizer = kind([{"params": weights[:2]}, {"params": weights[2:]}], **{"lr": 0.1} | settings)
        for step in range(12):
            optimizer.zero_grad()
            sum((x * torch.randn_like(x)).sum() for n, x in enumerate(weights) if n != step % 7).backward()
            with torch.inference_mode(step == 6):
                optimizer.step()
            if step == 2:
                saved = copy.deepcopy(optimizer.state_dict())
            if step == 5:
                optimizer.load_state_dict(saved)
        return weights, optimizer.state_dict()["state"]

    expected, calls = train(), ADAM.calls
    ADAM.redirect(fused=True)
    try:
        torch.testing.assert_close(train(), expected)
    finally:
        ADAM.restore()
    assert ADAM.calls == calls + 24


@pytest.fixture
def fused():
    ADAM.redirect(fused=True)
    yield
    ADAM.restore()


def test_a_weight_whose_layout_changes_later_is_refused_before_it_is_updated(fused):
    weight = torch.randn(4, 3, requires_grad=True)
    optimizer = torch.optim.AdamW([weight])
    weight.sum().backward()
    optimizer.step()
    weight.data = (before := weight.data.clone()).T.contiguous().T
    with pytest.raises(UnavailableError, match="lie in memory"):
        optimizer.step()
    assert torch.equal(weight, before)


def test_an_update_that_a_scaler_skips_in_an_optimizer_that_is_fused_already_is_not_counted(fused):
    weight = torch.randn(4, requires_grad=True)
    optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[weight]["step"] == 2
