"""What holds for all four models."""

import pytest
import torch

from attnbench.attention import Lengths
from attnbench.attention.registry import get_backend
from attnbench.data.batch import Batch
from attnbench.models.fast.loss import IGNORE
from attnbench.verify.model_check import Candidate, candidate_of, check_model, gradients
from tests.helpers import accepting, workload_of

TEXT_MODELS = {
    "gpt2": ({"name": "gpt2", "window": 20, "kv_heads": 1}, ["sdpa", "flex", "flash_attn", "xformers", "torch_varlen"]),
    "t5": ({"name": "t5"}, ["sdpa", "flex", "xformers", "fused_bias"]),
    "t5-rope": ({"name": "t5", "position": "rope", "activation": "gated_gelu"}, ["sdpa", "nested", "flash_attn"]),
    "favor": ({"name": "performer"}, ["linear_chunked", "naive", "fused_linear"]),
    "elu-both-ways": ({"name": "performer", "feature_map": "elu", "causal": False}, ["linear_chunked"]),
}
MODELS = {label: model for label, (model, _) in TEXT_MODELS.items()} | {
    "video": {"name": "video", "grid": [2, 3, 4], "kernel_size": [2, 3, 3]},
}


def tiny(tmp_path, model, *, device=torch.device("cpu"), data=None, **config):  # noqa: B008
    linear = model["name"] == "performer"
    data = {"batch_size": 8} | ({} if model["name"] == "video" else {"seq_len": 48}) | (data or {})
    config = {"attention": "linear_chunked" if linear else "sdpa"} | config
    return workload_of(tmp_path, device, model={"preset": "tiny"} | model, data=data, **config)


@pytest.mark.parametrize("label", MODELS)
@pytest.mark.slow
def test_the_loss_falls(label, tmp_path):
    model = MODELS[label] | ({} if label == "video" else {"vocab": 32})
    data = {"batch_size": 16} if label == "video" else {"batch_size": 32, "seq_len": 12}
    workload = tiny(tmp_path, model, data=data, train={"lr": 1e-3 if label == "video" else 2e-3})
    workload.open_batches(0)()
    losses = []

    def steps():
        for _ in range(250):
            yield
            losses.append(float(workload.last_loss))
            if len(losses) >= 10 and sum(losses[-10:]) / 10 < target:
                return

    # Below chance, which a model that only learnt how frequent each class is would not get.
    target = 0.9 * torch.tensor(4.0 if label == "video" else 31.0).log()
    workload.run(steps())
    assert sum(losses[-10:]) / 10 < target < losses[0]


def hand_made_batch(documents, rows, width, batching, masked):
    """`rows` lists the numbers of each row's documents. Every third token of a document is a target."""
    ids, positions = torch.zeros(2, len(rows), width, dtype=torch.long)
    labels = torch.full_like(ids, IGNORE)
    for number, row in enumerate(rows):
        at = 0
        for tokens in (documents[n] for n in row):
            span = slice(at, at + len(tokens))
            ids[number, span], positions[number, span] = tokens, torch.arange(len(tokens))
            labels[number, span][::3] = tokens.flip(0)[::3]
            at += len(tokens)
    tensors = {"input_ids": ids, "positions": positions, "labels": labels}
    if masked:
        tensors["masked"] = torch.arange(width).repeat(len(rows), 1)
    return Batch(tensors, Lengths(tuple(tuple(len(documents[n]) for n in row) for row in rows), width, batching))


@pytest.mark.parametrize("batching", ["padded", "packed"])
@pytest.mark.parametrize(("label", "backend"), [(k, name) for k, (_, names) in TEXT_MODELS.items() for name in names])
@pytest.mark.slow
def test_a_batch_equals_its_documents_one_by_one(label, backend, batching, device, tmp_path):
    model = MODELS[label]
    masked = model["name"] == "t5" or model.get("causal") is False
    workload = tiny(tmp_path, model, device=device, data={"batching": batching, "seq_len": 200}, attention=backend)
    accepting(backend, workload.problems()[0])
    alone = tiny(tmp_path, model, device=device, data={"seq_len": 200}, attention="naive", precision="32-true")
    torch.manual_seed(1)
    documents = [torch.randint(500, (length,)) for length in (140, 1, 0, 37, 200, 9)]
    rows = [[0, 1, 2, 3], [], [4], [5]] if batching == "packed" else [[n] for n in range(len(documents))]
    batch = hand_made_batch(documents, rows, 200, batching, masked)
    singles = [hand_made_batch([tokens], [[0]], len(tokens), "fixed", masked) for tokens in documents if len(tokens)]
    targets = [int((single.tensors["labels"] != IGNORE).sum()) for single in singles]
    pieces = [(single, count / sum(targets)) for single, count in zip(singles, targets, strict=True)]

    with workload.precision.autocast(device):
        loss = workload.loss(workload.arguments(batch)).item()
    expected = sum(weight * alone.loss(alone.arguments(single)).item() for single, weight in pieces)
    ours = gradients(workload, [(batch, 1.0)])
    if device.type == "cpu":
        assert loss == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(ours, gradients(alone, pieces), rtol=1e-4, atol=1e-5)
    else:
        # In bf16, the bound is the product's own: a multiple of the plain formula's error on the same batch.
        assert loss == pytest.approx(expected, rel=torch.finfo(torch.bfloat16).eps)
        check_model(workload, Candidate(batch, ours, noisy=False))


@pytest.mark.parametrize(("label", "backend"), [(k, name) for k, (_, names) in TEXT_MODELS.items() for name in names])
def test_a_batch_that_is_all_padding_has_no_loss_and_no_nan(label, backend, device, tmp_path):
    model = MODELS[label]
    workload = tiny(
        tmp_path, model, device=device, data={"batching": "padded", "lengths": [0] * 8 + [5]}, attention=backend
    )
    accepting(backend, workload.problems()[0])
    batch = workload.batches(0)[0]
    assert batch.lengths.tokens == 0
    assert not any(gradient.any() for gradient in gradients(workload, [(batch, 1.0)]).values())


@pytest.mark.parametrize("label", MODELS)
@pytest.mark.slow
def test_checkpointing_and_compiling_change_no_gradient(label, tmp_path):
    plain = tiny(tmp_path, MODELS[label])
    pieces = [(plain.batches(0)[0], 1.0)]
    expected = gradients(plain, pieces)
    for config in ({"train": {"checkpointing": True}}, {"compile": {"mode": "aot_eager", "fullgraph": True}}):
        torch.testing.assert_close(gradients(tiny(tmp_path, MODELS[label], **config), pieces), expected)


def test_checkpointing_keeps_fewer_activations(tmp_path):
    def saved_bytes(checkpointing):
        workload, sizes = tiny(tmp_path, MODELS["gpt2"], train={"checkpointing": checkpointing}), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            workload.loss(workload.arguments(workload.batches(0)[0]))
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 2


@pytest.mark.parametrize(
    "model",
    [
        {"name": "t5", "position": "none", "activation": "gated_gelu"},
        {"name": "video", "kernel_size": "full"},
        {"name": "performer", "feature_map": "softmax", "causal": False},
    ],
    ids=lambda model: model["name"],
)
def test_flops_equal_torchs_count_where_attention_is_dense(model, tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    workload = tiny(tmp_path, model, attention="naive", data={} if model["name"] == "video" else {"seq_len": 200})
    batch = workload.batches(0)[0]
    with FlopCounterMode(display=False) as counter:
        workload.loss(workload.arguments(batch))
    assert workload.flops(batch.lengths) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_gpt2_small_has_its_known_size_and_flops(tmp_path):
    workload = workload_of(tmp_path, model="gpt2")
    model = workload._construct(torch.device("meta"))
    spare = (50304 - 50257) * 768
    assert sum(parameter.numel() for parameter in model.parameters()) - spare == 124_439_808
    weights, pairs = 12 * 12 * 768**2 + 50257 * 768, 1024 * 1025 // 2
    assert model.flops(Lengths.fixed(1, 1024)) == 2 * weights * 1024 + 12 * 4 * 768 * pairs


@pytest.mark.parametrize("label", MODELS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.slow
def test_honest_models_pass_the_model_check(label, precision, device, tmp_path):
    for seed in range(20 if precision == "32-true" or device.type == "cuda" else 2):
        workload = tiny(tmp_path, MODELS[label], device=device, precision=precision, train={"seed": seed})
        batch = workload.batches(seed)[0].take(slice(2))
        check_model(workload, candidate_of(workload, batch))


def test_video_takes_one_to_three_axes(tmp_path):
    for grid, kernel in (([30], 7), ([5, 6], [3, 4]), ([3, 4, 5], 3)):
        workload = tiny(tmp_path, {"name": "video", "grid": grid, "kernel_size": kernel})
        batch = workload.batches(0)[0]
        assert workload.problems()[0].pattern.neighborhood.grid == tuple(grid)
        found = gradients(workload, [(batch, 1.0)])
        workload.use(get_backend("naive"))
        torch.testing.assert_close(gradients(workload, [(batch, 1.0)]), found)
