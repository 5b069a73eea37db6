"""Each private name of torch still does what we use it for. Run these first on a new release of torch."""

import inspect

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from attnbench.attention import compat


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()


def test_a_backward_pass_has_an_id():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(compat.backward_pass_id()))
    x.sum().backward()
    assert compat.backward_pass_id() < 0 <= seen[0]


def test_a_custom_function_switches_forward_gradients_off_and_no_grad_does_not():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return torch.tensor(compat.forward_gradients_enabled())

    with torch.no_grad():
        assert compat.forward_gradients_enabled()
    assert not Probe.apply(torch.ones(1))


def test_compiled_code_says_when_it_is_entered_and_a_write_is_counted(monkeypatch):
    frames = torch._dynamo.eval_frame
    monkeypatch.setattr(frames, "_is_skip_guard_eval_unsafe_stance", frames._is_skip_guard_eval_unsafe_stance)
    x, seen = torch.ones(1), []
    compat.before_compiled_code(lambda: seen.append(compat.writes_to(x)))
    double = torch.compile(lambda: x.mul_(2), backend="eager", fullgraph=True)
    double(), torch.compiler.disable(x.neg)(), double()
    assert seen == [0, 1]


def test_a_transform_of_torch_func_is_noticed():
    assert torch.vmap(lambda x: x + compat.inside_torch_func())(torch.zeros(1)).item() == 1
    assert not compat.inside_torch_func()


def test_sdpa_tells_its_kernels_and_its_choice():
    q = torch.randn(1, 2, 8, 16)
    assert compat.sdpa_choice(q, q, q) == SDPBackend.FLASH_ATTENTION.value
    with sdpa_kernel(SDPBackend.MATH):
        assert compat.enabled_sdpa_kernels() == [SDPBackend.MATH]
        assert compat.sdpa_choice(q, q, q) == SDPBackend.MATH.value
    torch.testing.assert_close(compat.torch_sdpa(q, q, q), (q @ q.mT / 4).softmax(-1) @ q)


def test_a_dispatch_mode_can_be_left():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        x @ x
        with compat.without_dispatch_modes():
            x @ x
    assert counter.get_total_flops() == 16


def test_a_mask_mod_can_index_by_a_mapped_number():
    table = torch.tensor([5, 6, 7])
    with compat.TransformGetItemToIndex():
        assert torch.vmap(lambda index: table[index])(torch.tensor([2, 0])).tolist() == [7, 5]


def test_a_callback_inside_dynamo_sees_the_trace_and_can_restart_it():
    seen, before = [], compat.graphs_compiled()

    def look(context):
        with compat.unset_fake_temporarily():
            tensors = context.get_local("x").as_fake(), torch.ones(1)
        fake = [isinstance(x, compat.FakeTensor) for x in tensors]
        seen.append((compat.is_tracing(), compat.tracing_stack()[-1].name, compat.compile_id(), fake))
        if len(seen) == 1:
            raise compat.RestartAnalysis(restart_reason="once")

    def traced(x):
        compat.comptime(look)
        return x + 1

    torch.compile(traced, backend="eager", fullgraph=True)(torch.ones(1))
    assert seen == [(True, "traced", "0/0", [True, False])] * 2
    assert not compat.is_tracing()
    assert compat.graphs_compiled() == before + 1


def test_the_stance_is_read():
    with torch.compiler.set_stance("force_eager"):
        assert compat.is_forced_eager()
    assert not compat.is_forced_eager()


@pytest.mark.parametrize("limits", [(2, 100), (100, 2)])
def test_either_recompile_limit_stops_the_compiling(limits):
    function, usual, before = (
        torch.compile(lambda x: x + 1, backend="eager"),
        compat.recompile_limits(),
        compat.graphs_compiled(),
    )
    compat.set_recompile_limits(*limits)
    try:
        assert compat.recompile_limits() == limits
        for dimensions in range(4):
            function(torch.ones([2] * dimensions))
    finally:
        compat.set_recompile_limits(*usual)
    assert compat.graphs_compiled() == before + 2


def test_a_loader_hands_out_batches_through_one_method():
    assert type(iter(DataLoader([1]))).__next__ is compat.LoaderIterator.__next__


def test_the_autotuner_tunes_through_that_method_before_a_launch():
    owner, method = compat.autotuner()
    assert callable(getattr(owner, method))
    assert f"self.{method}(" in inspect.getsource(owner.run)


def test_torchs_key_is_computed_once():
    assert compat.torch_key() is compat.torch_key()


@pytest.mark.slow
@pytest.mark.extended
def test_code_that_keeps_its_saved_tensors_can_make_a_second_backward_pass():
    def train(backend):
        function = torch.compile(lambda x: (x @ x).exp() @ x, backend=backend)
        function(x := torch.ones(4, 4, requires_grad=True)).sum().backward()
        (loss := function(x).sum()).backward(retain_graph=True)
        loss.backward()

    with pytest.raises(RuntimeError, match="donated buffers"):
        train("inductor")
    train(compat.inductor_keeping_saved_tensors)
