"""A check is worth what it catches."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from attnbench.attention import Lengths, Pattern
from attnbench.attention.backend import UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check import check_operator
from attnbench.attention.check.case import Case, WrongError
from attnbench.attention.check.dropout import shared_draws
from attnbench.attention.check.examples import EXAMPLES, example
from attnbench.attention.check.hostile import fragilities
from attnbench.attention.check.second_derivative import require_second_derivative
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend
from attnbench.user_code import run_file
from tests.helpers import CPU, FAULTS, accepting

run_file(Path(FAULTS))

PLANTED = [
    ("swapped_layout", "causal", "the output .* attends over the heads.* layout"),
    ("heads_first_output", "causal", r"the output has shape \[2, 4, 197, 64\]; the layout"),
    ("causal_ignored", "causal", "the output is off"),
    ("scale_dropped", "causal", "the output is off"),
    ("scale_off_by_5_percent", "causal", "the output is off"),
    ("k_detached", "causal", "the gradient of k is off .* all zeros"),
    ("window_off_by_one", "causal window", "the output"),
    ("dropout_ignored", "dropout", "the output shows 0.0% of the weights dropped"),
    ("dropout_not_rescaled", "dropout", "the output does not scale the weights|the output is off"),
    ("dropout_redrawn_backward", "dropout", "with dropout, the gradient of q is off"),
    ("dropout_of_the_output", "dropout", "with dropout, the output is off"),
    ("dropout_of_whole_keys", "dropout", "the same weights dropped in queries that lie 16 apart"),
    ("dropout_alike_in_all_heads", "dropout", "the same weights dropped in neighbouring heads"),
    ("dropout_without_dq", "dropout", "with dropout, the gradient of q is off"),
    ("scores_clamped", "causal", "as sharp as a trained model's .* the output is off"),
    ("groups_interleaved", "grouped", "the output is off"),
    ("bias_without_gradient", "bias", "the gradient of the bias is off"),
    ("bias_mirrored", "bias", "the output is off"),
    ("documents_leak", "causal packed", "the output is off"),
    ("documents_leak", "padded", "the output is off"),
    ("nan_in_padding", "padded", "the output holds NaN"),
    ("window_shrinks_at_border", "neighborhood 2D", "the output is off"),
    ("axes_swapped", "neighborhood 3D", "the output is off"),
    ("normaliser_detached", "causal linear", "the gradient of q is off"),
    ("normaliser_sees_the_future", "causal linear", "the output is off"),
    ("state_crosses_documents", "causal linear packed", "the output is off"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("name", "label", "reason"), PLANTED)
def test_a_planted_fault_is_wrong(name, label, reason, dtype, device):
    with pytest.raises(WrongError, match=reason):
        check_operator(get_backend(name), *example(label, dtype, device))


HONEST = get_backend("honest").limits.features | {"padded_keys"}


@pytest.mark.parametrize("label", [x for x in EXAMPLES if example(x, torch.float32, CPU)[0].features <= HONEST])
@pytest.mark.slow
def test_the_faults_honest_twin_passes(label, device):
    check_operator(get_backend("honest"), *example(label, torch.bfloat16, device))


@pytest.mark.slow
def test_one_dropped_key_in_thousands_is_found(device):
    problem, _ = example("full", torch.bfloat16, device)
    with pytest.raises(WrongError, match=r"the output (shows another mask: in row 0, query 0 misses key 1999|is off)"):
        check_operator(get_backend("last_key_dropped"), replace(problem, heads=1, kv_heads=1), Lengths.fixed(1, 2000))


def test_the_probe_alone_names_a_missing_key(device, monkeypatch):
    monkeypatch.setattr("attnbench.attention.check.check_values", lambda case: 0.0)
    with pytest.raises(WrongError, match="in row 0, query 70 wrongly sees key 0"):
        check_operator(get_backend("window_off_by_one"), *example("causal window", torch.float32, device))


def test_the_models_strides_are_used(device):
    problem, lengths = example("causal", torch.float32, device)
    check_operator(get_backend("assumes_contiguous"), problem, lengths)
    with pytest.raises(WrongError):
        check_operator(get_backend("assumes_contiguous"), problem, lengths, strides=((197 * 768, 768, 64, 1),) * 3)


@pytest.mark.parametrize(
    "label", ["padded", "causal packed", "mask", "padded keys", "dropout", "bias", "additive mask"]
)
def test_a_row_at_a_time_gives_the_same_share(label, monkeypatch):
    arguments = (get_backend("honest"), *example(label, torch.float32, CPU))
    with torch.random.fork_rng():  # so that both drop the same weights
        whole = check_operator(*arguments)
    monkeypatch.setattr("attnbench.attention.check.case._VALUES_IN_A_PART", 1)
    assert check_operator(*arguments) == pytest.approx(whole, rel=1e-6)


def test_a_bias_that_many_rows_share_passes_in_fp16(device):
    """As Swin's windows do. The probe's large values add up in its gradient."""
    problem = Problem(Pattern(bias="dense"), 1, 1, 16, 16, torch.float16, device, "fixed")
    assert check_operator(get_backend("sdpa"), problem, Lengths.fixed(1024, 49)) <= 1


def test_a_fault_in_the_last_part_is_found(device, monkeypatch):
    monkeypatch.setattr("attnbench.attention.check.case._VALUES_IN_A_PART", 1)
    problem, _ = example("causal packed", torch.float32, device)
    arguments = (get_backend("documents_leak"), problem, Lengths.packed([[50], [50], [20, 30]], 50))
    with pytest.raises(WrongError, match="the output is off"):
        check_operator(*arguments)
    monkeypatch.setattr("attnbench.attention.check.check_values", lambda case: 0.0)
    with pytest.raises(WrongError, match="in row 2, query 20 wrongly sees key 0"):
        check_operator(*arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "label", "faults"),
    [
        ("maximum_not_subtracted", "causal", ["with all scores near -128", "with all scores near +128"]),
        ("honest", "mask", ["where a query sees no key"]),
        ("naive", "mask", []),
        ("sdpa_math", "additive mask", []),
        ("sdpa_flash", "causal", []),
    ],
)
def test_a_failure_on_hostile_inputs_is_fragile_and_not_wrong(name, label, faults, dtype, device):
    if name == "sdpa_flash" and device.type == "cuda":
        dtype = torch.bfloat16
    problem, lengths = example(label, dtype, device)
    check_operator(accepting(name, problem), problem, lengths)
    assert [said.partition(",")[0] for said in fragilities(Case(get_backend(name), problem, lengths))] == faults


@pytest.mark.gpu
def test_cudnn_with_a_mask_and_a_ragged_last_tile_is_fragile(record_property):
    problem, _ = example("mask", torch.bfloat16, torch.device("cuda", 0))
    backend, lengths = accepting("sdpa_cudnn", problem), Lengths.fixed(2, 320)
    check_operator(backend, problem, lengths)
    found = fragilities(Case(backend, problem, lengths))
    if torch.__version__ < "2.12":  # the cuDNN of later releases is not known to do it
        assert found[0].startswith("with all scores near -128")


def test_draws_that_nearby_queries_share_pass_and_are_named(device):
    problem, lengths = example("dropout", torch.float32, device)
    check_operator(get_backend("dropout_as_cudnn_draws_it"), problem, lengths)
    said = shared_draws(Case(get_backend("dropout_as_cudnn_draws_it"), problem, lengths))
    assert said == "its dropout drops the same weights in queries that lie 2 apart"
    assert shared_draws(Case(get_backend("honest"), problem, lengths)) is None


def test_float64_has_room_for_rounding_and_none_for_fp32(monkeypatch):
    problem, lengths = Problem(Pattern(causal=True), 4, 4, 16, 16, torch.float64), Lengths.fixed(4, 64)
    assert check_operator(get_backend("sdpa"), problem, lengths) < 0.1
    call = Naive.call
    monkeypatch.setattr(Naive, "call", lambda *arguments: call(*arguments).float().double())
    with pytest.raises(WrongError, match="the output is off"):
        check_operator(get_backend("naive"), problem, lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("label", ["full", "dropout", "causal cross", "padded keys", "grouped window packed", "mask"])
def test_the_plain_formula_has_a_second_derivative_and_a_fused_kernel_has_none(label, dtype):
    problem, lengths = example(label, dtype, CPU)
    for name in ("naive", "sdpa_math"):
        require_second_derivative(accepting(name, problem), problem, lengths)
    with pytest.raises(UnavailableError, match="second derivative, and it has none"):
        require_second_derivative(get_backend("sdpa"), problem, lengths)
