"""What the models do for speed gives what the plain code gives."""

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from attnbench.attention import Lengths
from attnbench.attention.check.case import WrongError
from attnbench.models.fast import loss
from attnbench.models.fast.casting import autocast_together
from attnbench.models.gpt2 import GPT2
from attnbench.models.layers import plan_for
from attnbench.models.settings import GPT2Settings
from attnbench.verify.model_check import candidate_of, check_model
from tests.helpers import needs_the_interpreter, workload_of


def _loss_inputs(rows, size, device):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 16, device=device), torch.randn(-(-size // 128) * 128, 16, device=device)
    labels = torch.randint(size, (rows,), device=device)
    labels[:3] = torch.tensor([loss.IGNORE, 0, size - 1])
    return x.requires_grad_(), weight.requires_grad_(), labels


def _plain_loss(x, weight, labels, size):
    return cross_entropy(linear(x, weight[:size]), labels, ignore_index=loss.IGNORE, reduction="sum")


def _with_gradients(value, x, weight):
    return value, *torch.autograd.grad(value * 0.3, (x, weight))


@needs_the_interpreter
@pytest.mark.parametrize(("rows", "size"), [(130, 100), (3, 20000)])
def test_the_sliced_loss_is_cross_entropy(rows, size, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_IN_A_SLICE", 128 * 128)
    x, weight, labels = _loss_inputs(rows, size, "cpu")
    ours = _with_gradients(loss.sliced_loss(x, weight, labels, size, True)[0], x, weight)
    torch.testing.assert_close(ours, _with_gradients(_plain_loss(x, weight, labels, size), x, weight))


@needs_the_interpreter
def test_a_label_that_is_no_token_gives_no_loss():
    x, weight, labels = _loss_inputs(4, 100, "cpu")
    labels[3] = 100
    assert loss.sliced_loss(x, weight, labels, 100, False)[0].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_sliced_loss_is_as_exact_as_autocasts(dtype, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_IN_A_SLICE", 1 << 24)
    x, weight, labels = _loss_inputs(1000, 50257, "cuda")
    truth = _with_gradients(_plain_loss(x, weight, labels, 50257), x, weight)
    with torch.autocast("cuda", dtype):
        values = [function(x, weight, labels, 50257) for function in (loss.summed_loss, _plain_loss)]
        with torch.no_grad():
            assert loss.summed_loss(x, weight, labels, 50257) == values[0]
    for ours, plain, true in zip(*(_with_gradients(value, x, weight) for value in values), truth, strict=True):
        assert (ours - true).norm() <= 2 * (plain - true).norm() + 1e-5 * true.norm()


def _tiny_in_bf16(tmp_path, **config):
    model = {"name": "gpt2", "preset": "tiny", "layers": 1}
    workload = workload_of(tmp_path, model=model, data={"batch_size": 2, "seq_len": 16}, precision="bf16", **config)
    return workload, workload.batches(0)[0]


@pytest.mark.parametrize("mode", ["eager", {"mode": "aot_eager", "fullgraph": True}], ids=["eager", "compiled"])
def test_the_check_catches_a_faulty_loss_kernel(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "has_kernel", lambda device: True)
    monkeypatch.setattr(loss, "sliced_loss", lambda *inputs: [1.2 * _plain_loss(*inputs[:4])])
    workload, batch = _tiny_in_bf16(tmp_path, compile=mode)
    with pytest.raises(WrongError, match="in the model"):
        check_model(workload, candidate_of(workload, batch))


@pytest.mark.parametrize(("compiler", "capability"), [("gcc", (8, 0)), (None, (8, 0)), ("gcc", (7, 5))])
def test_a_gpu_without_the_loss_kernel_is_told_so(compiler, capability, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(loss, "which", lambda name: compiler)
    monkeypatch.setattr(loss, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("attnbench.workloads.builtin.has_kernel", loss.has_kernel.__wrapped__)
    workload, _ = _tiny_in_bf16(tmp_path)
    assert workload.notes() == []
    workload.device = torch.device("cuda", 0)
    assert any("holds all logits" in note for note in workload.notes()) == (not compiler or capability < (8, 0))


def test_a_compiled_block_computes_the_same(device):
    torch.manual_seed(0)
    model = GPT2(GPT2Settings(preset="tiny")).to(device)
    for parameter in model.parameters():  # gains of one and biases of zero would hide how they are folded
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    ids = torch.randint(512, (2, 24), device=device)
    arguments = (ids, ids % 24, ids.flip(1), plan_for(model, model.problem, Lengths.fixed(2, 24)))
    losses = [function(*arguments) for function in (model, torch.compile(model, backend="aot_eager", fullgraph=True))]
    eager, compiled = ((value, torch.autograd.grad(value, list(model.parameters()))) for value in losses)
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
def test_casting_together_gives_autocasts_own_results(compiled, device):
    layers, x = [torch.nn.Linear(8, 8, device=device) for _ in range(2)], torch.randn(4, 8, device=device)
    parameters = [parameter for layer in layers for parameter in layer.parameters()]

    def together(x):
        first, second = autocast_together(*layers)
        return torch.nn.functional.linear(torch.nn.functional.linear(x, *first), *second)

    with torch.autocast(device.type, torch.bfloat16):
        ours = torch.compile(together, backend="aot_eager", fullgraph=True, disable=not compiled)(x)
        theirs = layers[1](layers[0](x))
    results = [(y, torch.autograd.grad(y.sum(), parameters)) for y in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
