"""The check on models that it was not made for, and rows that mean what they say."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch

from attnbench.attention import register, registry
from attnbench.attention.backend import UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check.case import WrongError
from attnbench.errors import InputError
from attnbench.fit import checkpoint
from attnbench.report.table import tables
from attnbench.timing.timer import Clock
from attnbench.user_code import function_named, run_file
from attnbench.verify.model_check import candidate_of, check_live_calls, check_model, gradients, nudge_zeros
from attnbench.verify.prepare import prepare_workload
from attnbench.workloads.unswapped import UnswappedSearch
from tests.helpers import CPU, FAULTS, by_backend, cells_of, tiny_fit, tiny_run, workload_of
from tests.results.made_up import timed
from tests.verify.generated_faults import ThroughAWorkspace

MODELS = Path(__file__).with_name("awkward_models.py")
SIGNALS = {"name": f"{MODELS}:signals", "batch_size": 2}
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 256,
}


def net(kind):
    return {"model": {"name": f"{MODELS}:Net", "args": {"kind": kind}}, "data": SIGNALS}


def line(comment):
    lines = MODELS.read_text().splitlines()
    return f"{MODELS.name}:{next(n for n, text in enumerate(lines, 1) if text.endswith(f'# {comment}'))}"


def model_share(workload):
    nudge_zeros(workload)
    return check_model(workload, candidate_of(workload, workload.batches(0)[0]))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kind", ["noise", "zeros", "experts"])
def test_an_honest_backend_passes_with_every_seed(kind, precision, device, tmp_path):
    for seed in range(int(os.environ.get("SEEDS", "3"))):
        assert model_share(workload_of(tmp_path, device, **net(kind), precision=precision, train={"seed": seed})) > 0


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kind", ["plain", "noise", "zeros", "experts"])
def test_the_model_check_alone_finds_a_workspace_that_layers_share(kind, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    workspace = {}

    def formula(*qkv):
        return torch._C._nn.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)

    register("shared")(lambda q, k, v, plan: ThroughAWorkspace.apply(q, k, v, formula, workspace))
    with pytest.raises(WrongError, match="in the model, the gradient of"):
        model_share(workload_of(tmp_path, **net(kind), precision=precision, attention="shared", plugins=[MODELS]))


@pytest.mark.parametrize(("struck", "name"), [(0, "q"), (1, "k"), (2, "v")])
def test_each_live_call_is_compared_with_its_gradients(struck, name, tmp_path):
    class Halving(Naive):
        def call(self, *given):
            *qkv, plan = given
            qkv[struck] = (qkv[struck] + qkv[struck].detach()) / 2
            return super().call(*qkv, plan)

    workload = workload_of(tmp_path, **net("experts"))
    step = partial(gradients, workload, [(workload.batches(0)[0], 1.0)])
    assert check_live_calls(workload, Naive(), step) > 0
    with pytest.raises(WrongError, match=f"the gradient of {name} of attention call 2 is off"):
        check_live_calls(workload, Halving(), step)


def test_a_backends_hook_on_its_output_does_not_reach_the_oracle(tmp_path):
    class Halving(Naive):
        def call(self, *given):
            output = super().call(*given)
            output.register_hook(lambda gradient: gradient / 2)
            return output

    workload = workload_of(tmp_path, **net("plain"))
    with pytest.raises(WrongError, match="the gradient of q of attention call 2 is off"):
        check_live_calls(workload, Halving(), partial(gradients, workload, [(workload.batches(0)[0], 1.0)]))


@pytest.mark.slow
def test_a_compiled_model_gets_the_same_noise_as_its_reference(tmp_path):
    assert prepare_workload(workload_of(tmp_path, **net("noise"), compile="aot_eager")).check.model < 0.5


def test_a_loss_that_reaches_no_attention_is_an_error_that_names_the_other_scalar(tmp_path):
    with pytest.raises(InputError, match=r"no gradient of its loss reaches attention.* output\[2\] is one too"):
        model_share(workload_of(tmp_path, **net("two scalars")))


def test_a_model_that_carries_a_document_into_the_next_is_unsupported(tmp_path):
    def prepared(size):
        data = {"batch_size": 2, "seq_len": 32, "batching": "packed", "lengths": [12, 20]}
        return prepare_workload(
            workload_of(tmp_path, model={"name": f"{MODELS}:Convolving", "args": {"size": size}}, data=data)
        )

    assert prepared(1).check.document_leak is None
    with pytest.raises(UnavailableError, match=r"carries one packed document into the next, first in mix \(Conv1d"):
        prepared(3)


@pytest.mark.parametrize("ones", [True, False])
def test_a_mask_of_ones_that_switches_packing_off_is_a_leak(ones, tmp_path):
    data = {"name": f"{MODELS}:packed_rows", "args": {"ones": ones}, "batch_size": 2}
    check = prepare_workload(workload_of(tmp_path, model={"name": "hf", "id": "llama", "args": LLAMA}, data=data)).check
    assert ("even one of all ones" in (check.document_leak or "")) == ones


@pytest.mark.parametrize(
    ("name", "args", "shift"),
    [("llama", {}, 0), ("Wrapped", {"own_loss": False}, 0), ("Wrapped", {"own_loss": True}, 1)],
)
def test_transformers_gets_the_labels_that_it_shifts_itself(name, args, shift, tmp_path):
    workload = workload_of(tmp_path, model={"name": f"{MODELS}:{name}", "args": args}, data={"seq_len": 16})
    tensors = workload.batches(0)[0].tensors
    assert torch.equal(tensors["labels"][:, 1:-1], tensors["input_ids"][:, 1 + shift : 15 + shift])


@pytest.mark.slow
def test_under_fit_a_transformers_model_from_a_function_learns_the_next_token(tmp_path):
    (tmp_path / "abc.txt").write_text("abcdefgh" * 400)
    data = {"name": "text", "path": tmp_path / "abc.txt", "batch_size": 4, "seq_len": 32}
    tiny_fit(tmp_path / "fit", model=f"{MODELS}:llama", data=data, train={"steps": 60, "lr": 0.01})
    model = function_named(f"{MODELS}:llama", "model")()
    model.load_state_dict(checkpoint.load(tmp_path / "fit/training/checkpoint.pt")["model"])
    assert bytes(model(torch.tensor([list(b"abcdefgh")])).logits[0].argmax(-1).tolist()) == b"bcdefgha"


def test_attention_that_no_kernel_computes_is_found_with_its_line_and_cause_and_a_router_is_not(tmp_path):
    (found,) = workload_of(tmp_path, **net("by hand")).unswapped()
    assert (found.event.where, found.shapes) == (line("by hand"), ((4, 48, 32), (4, 32, 48), (4, 48, 32)))
    assert found.event.reason.endswith(f"not swapped since its scores or weights go into `square` at {line('by hand')}")
    assert workload_of(tmp_path, **net("experts")).unswapped() == []


def test_attention_whose_weights_are_cut_and_joined_is_counted():
    q = torch.randn(2, 8, 4)
    with (search := UnswappedSearch({})):
        weights = (q @ q.mT).softmax(-1)
        torch.cat([torch.zeros(2, 1, 8), weights[:, 1:]], dim=1) @ q
    assert [each.event.count for each in search.found()] == [1]


def one_steps_work(workload):
    workload.open_batches(0)()
    next(iter(workload.feed))
    return workload.work(1)


def test_a_model_of_signals_has_tokens_and_flops(tmp_path):
    work = one_steps_work(workload_of(tmp_path, **net("plain")))
    weights, attention = 2 * 16 * 64 + 2 * 4 * 64 * 64, 2 * 2 * 48 * 64
    assert (work.tokens, work.flops) == (2 * 48, 3 * 2 * 48 * 2 * (weights + attention))


def test_without_a_call_to_swap_signals_have_no_tokens_and_no_backend_is_missed(tmp_path):
    workload = workload_of(tmp_path, model=f"{MODELS}:all_by_hand", data=SIGNALS, attention="as_is")
    assert prepare_workload(workload).rivals == {}
    assert one_steps_work(workload).tokens is None


@pytest.mark.slow
def test_as_is_shows_the_kernel_that_the_model_gets_as_written(tmp_path):
    cells = by_backend(tiny_run(tmp_path, **net("five dimensions"), sweep={"attention": ["sdpa", "as_is"]}))
    assert (cells["sdpa"].kernel_family, cells["as_is"].kernel_family) == ("CPU flash", None)
    assert "math kernel" in cells["as_is"].profile.fallback
    assert [cells[name].profile.fell_back_to_math for name in ("as_is", "sdpa")] == [True, False]
    assert cells["sdpa"].profile.kernel_families == ["CPU flash"]
    assert f"math kernel at {line('five dimensions')}." in cells["sdpa"].notes[0]


def test_as_is_needs_a_model_with_attention_of_its_own_and_is_no_part_of_all():
    assert "as_is" not in [cell.config.attention for cell in cells_of(net("plain"), "attention=all")]
    with pytest.raises(InputError, match="as_is is for a script, a transformers model or your own"):
        cells_of({"model": "gpt2", "attention": "as_is"})


def test_a_title_says_what_was_left_out(tmp_path):
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    workload = workload_of(tmp_path, model={"name": "hf", "id": "whisper", "args": sizes}, data={"seq_len": 8})
    results = timed({"sdpa": 10})
    results.cells[0].left_out = workload.unmeasured_part()
    assert tables(results)[0].title.startswith("gpt2-small without its encoder")


def test_opening_a_loader_is_no_part_of_any_step(tmp_path, monkeypatch):
    """On a clock that only the loader's sleep moves. Its batches end every third step."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    workload = workload_of(tmp_path, model=f"{MODELS}:Net", data=SIGNALS | {"args": {"opening": 3.0, "count": 3}})
    switch = workload.open_batches(0)
    opened, start = now[0], Clock(CPU).host()
    switch()
    next(batches := iter(workload.feed))
    assert now[0] == opened
    for _ in range(7):
        next(batches)
    assert (now[0] - opened, Clock(CPU).host() - start) == pytest.approx((6, 0), abs=1e-9)


def test_a_loader_has_a_random_stream_of_its_own(tmp_path):
    workload = workload_of(tmp_path, **net("plain"))

    def second_batch(seed, draws):
        batches = workload.batches(seed)
        batches[0]
        torch.rand(draws)
        return batches[1].tensors["x"]

    assert torch.equal(second_batch(0, draws=1), second_batch(0, draws=5))
    assert not torch.equal(second_batch(0, draws=1), second_batch(1 << 32, draws=1))
    before = torch.get_rng_state()
    workload.batches(3)[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_dropout_that_cannot_be_replayed_is_fragile_and_with_checkpointing_wrong(tmp_path):
    run_file(Path(FAULTS))
    config = {
        "model": {"name": "gpt2", "preset": "tiny", "layers": 1, "dropout": 0.1},
        "data": {"batch_size": 1, "seq_len": 48},
    }
    config |= {"attention": "dropout_from_its_own_generator", "plugins": [FAULTS]}
    assert "torch's random state" in prepare_workload(workload_of(tmp_path, **config)).check.fragile[0]
    with pytest.raises(WrongError, match="checkpointing recomputes other weights"):
        prepare_workload(workload_of(tmp_path, **config, train={"checkpointing": True}))
