"""The private names of torch that a new release may move. tests/attention/test_compat.py tests what each does.

Those that compiled code can reach are aliases and not wrappers, since Dynamo knows torch's functions by identity.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import variables
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import SourcelessBuilder, wrap_fx_proxy
from torch._guards import CompileContext, TracingContext
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake, unset_fake_temporarily
from torch.nn.attention import _cur_sdpa_kernel_backends as enabled_sdpa_kernels
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

DEVICE_MODE_FILE = _device.__file__  # under torch.set_default_device, each call passes through it
assert_on_the_device = torch._assert_async
backward_pass_id = torch._C._current_graph_task_id  # -1 outside a backward pass
forward_gradients_enabled = torch._C._is_fwd_grad_enabled
inside_torch_func = torch._C._are_functorch_transforms_active
share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
sdpa_choice = torch._fused_sdp_choice
torch_sdpa = torch._C._nn.scaled_dot_product_attention  # people, and our redirection, replace torch.nn.functional's
tracing_stack = TracingContext.extract_stack  # of the code that Dynamo is tracing
with_subclass_functions = torch._C._EnableTorchFunction
without_storage = torch.Tensor._make_wrapper_subclass
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


class OperatorWatch(TorchDispatchMode):
    """A mode that sees the operators that run, and lets the code under it compile."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """A mode that spans a script's step can have the script's own modes on top of it."""
    modes = [_pop_mode() for _ in _get_current_function_mode_stack()]
    for other in reversed(modes):
        if other is not mode:
            _push_mode(other)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside `__torch_dispatch__`, autograd and the counting of writes are switched off."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        yield


def _translator(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def fake_mode_of(context: Any) -> Any:
    """`context` is that of a `comptime` callback, here and below."""
    return _translator(context).fake_mode


def allow_another_path(context: Any) -> None:
    """Dynamo expects a trace that starts again to go the same way."""
    _translator(context).speculation_log.clear()


def kept_between_restarts(context: Any) -> dict[str, Any]:
    """What is put here lasts as long as the tracing of one graph."""
    return vars(_translator(context).speculation_log)  # type: ignore[no-any-return]


def set_local(context: Any, name: str, constant: Any) -> None:
    """Set a variable of the function that Dynamo is tracing."""
    _translator(context).symbolic_locals[name] = SourcelessBuilder.create(_translator(context), constant)


def set_local_to_call(
    context: Any, name: str, function: Callable[..., Any], given: Sequence[torch.fx.Node | str]
) -> None:
    """Add a call to Dynamo's graph, without tracing into it, and set a variable to its result."""
    translator = _translator(context)
    arguments = tuple(x if isinstance(x, str) else torch.fx.Proxy(x, translator.output.current_tracer) for x in given)
    call = translator.output.create_proxy("call_function", function, arguments, {})
    translator.symbolic_locals[name] = wrap_fx_proxy(translator, call)


def inductor_keeping_saved_tensors(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """A backend for `torch.compile` whose code can make a second backward pass, as eager code can.

    `donated_buffer=False` would do that too, but must also be set while the user's own backward pass runs.
    """
    inductor: Callable[..., Any] = torch._dynamo.lookup_backend("inductor")
    with patch("torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs", return_value=[]):
        # The option also keeps this code apart from plain Inductor's in the caches, whose keys leave donating out.
        return inductor(graph, inputs, config_patches={"inplace_buffers": False})


def is_tracing() -> bool:
    """Whether this runs inside Dynamo, as a `comptime` callback does."""
    return TracingContext.try_get() is not None


def compile_id() -> str:
    """Name the graph that is being compiled, as the profiler will: "FUNCTION/GRAPH", both numbers."""
    return str(CompileContext.current_compile_id())


def graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def is_forced_eager() -> bool:
    return bool(torch._dynamo.eval_frame._stance.stance == "force_eager")


def before_compiled_code(callback: Callable[[], None]) -> None:
    """Call this whenever a function of `torch.compile` is entered, before its guards and where nothing is traced."""
    # This question comes before the dispatcher's state is saved, so a mode that the callback enters stays entered.
    frames: Any = torch._dynamo.eval_frame
    skips_guards = frames._is_skip_guard_eval_unsafe_stance

    def asked() -> bool:
        callback()
        return bool(skips_guards())

    frames._is_skip_guard_eval_unsafe_stance = asked


def writes_to(tensor: torch.Tensor) -> int:
    """Count the writes in place, without those through `.data`."""
    return tensor._version


def loader_of(iterator: LoaderIterator) -> tuple[Any, int, bool]:
    """Give a DataLoader's dataset, the number of its workers, and whether they outlast an epoch."""
    return iterator._dataset, iterator._num_workers, iterator._persistent_workers


def recompile_limits() -> tuple[int, int]:
    """How many graphs Dynamo compiles of a function: for one module or closure, and for all together."""
    return dynamo_config.recompile_limit, dynamo_config.accumulated_recompile_limit


def set_recompile_limits(each: int, together: int) -> None:
    dynamo_config.recompile_limit, dynamo_config.accumulated_recompile_limit = each, together


def skipped_guards() -> tuple[bool, bool]:
    """Whether Dynamo trusts a module to get no hooks, and its weights to stay frozen or trained."""
    return dynamo_config.skip_nnmodule_hook_guards, dynamo_config.skip_tensor_guards_with_matching_dict_tags


def set_skipped_guards(on_hooks: bool, on_weights: bool) -> None:
    dynamo_config.skip_nnmodule_hook_guards = on_hooks
    dynamo_config.skip_tensor_guards_with_matching_dict_tags = on_weights


@cache
def guard_class_attributes() -> None:
    """Before torch 2.13, a graph takes a class's number, such as `Config.temperature`, for a constant."""
    if torch.__version__ >= "2.13":
        return
    kind: Any = variables.UserDefinedClassVariable
    read = kind.var_getattr

    def guarded(variable: Any, translator: Any, name: str) -> Any:
        value = read(variable, translator, name)
        is_constant = variable.source and isinstance(value, variables.ConstantVariable)
        if is_constant and hasattr(variable.value, name) and getattr(variable.value, name) is value.value:
            install_guard(AttrSource(variable.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
        return value

    kind.var_getattr = guarded


def global_hooks() -> tuple[int, ...]:
    """The ids of the hooks that run around every module."""
    hooks: Any = torch.nn.modules.module
    forward = (*hooks._global_forward_pre_hooks, *hooks._global_forward_hooks)
    return (*forward, *hooks._global_backward_pre_hooks, *hooks._global_backward_hooks)


def autotuner() -> tuple[Any, str]:
    """The class and the name of the method by which Inductor times a kernel's configs. This imports Triton."""
    return import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner, "autotune_to_one_config"


def torch_key() -> bytes:
    """Hash torch's sources for the compile caches. Only a process's first call takes time."""
    return bytes(import_module("torch._inductor.codecache").torch_key())
