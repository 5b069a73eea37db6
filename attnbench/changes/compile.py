"""Compiles the script's model, as a whole or block by block. `eager` switches the script's own compiling off."""

import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any

from attnbench.changes import Change
from attnbench.config.schema import CompileSettings
from attnbench.results.record import Habits

if TYPE_CHECKING:
    from torch import Tensor, nn

    from attnbench.changes.model import Function, Wrapper


_MOST_PARTS = 8
_OTHER_HOOKS = "attnbench: the model runs uncompiled while a hook on all modules is set that its graphs do not have"


class CompileChange(Change):
    def is_done_by(self, script: Habits) -> bool:
        is_the_same = self.config.compile.model_dump() == CompileSettings(mode=script.compile).model_dump()
        return is_the_same and (script.compiles_its_model or not self.config.compile.enabled)

    def why_not_for(self, script: Habits) -> str | None:
        return script.why_no_model if self.config.compile.enabled else None

    def words(self) -> str:
        settings = self.config.compile
        if not settings.enabled:
            return "no torch.compile"
        how = {"inductor": "", "reduce-overhead": " with CUDA graphs"}.get(settings.mode, f" ({settings.mode})")
        others = settings.model_dump(exclude_defaults=True, exclude={"mode", "scope"})
        rest = "".join(f", {key}={value}" for key, value in others.items())
        return f"torch.compile{' of each block' if settings.scope == 'block' else ''}{how}{rest}"

    def by_hand(self, script: Habits) -> str:
        settings = self.config.compile
        if not settings.enabled:
            return 'torch.compiler.set_stance("force_eager")'
        given = settings.model_dump(exclude_defaults=True, include={"fullgraph", "dynamic", "options"})
        arguments, mode = {key: repr(value) for key, value in given.items()}, repr(settings.mode)
        if settings.mode == "aot_eager":
            arguments = {"backend": mode} | arguments
        elif settings.mode != "inductor" and settings.options:  # torch.compile takes a mode or options, not both
            arguments["options"] = f"torch._inductor.list_mode_options({mode}) | {arguments['options']}"
        elif settings.mode != "inductor":
            arguments = {"mode": mode} | arguments
        call = f"compile({', '.join(f'{key}={value}' for key, value in arguments.items())})"
        if settings.scope == "block":
            return f"for block in blocks: block.{call}"
        # `compile` changes only a module's `__call__`, so it does nothing for a model whose methods the script calls.
        return f"for part in parts: part.{call}  # {_listed(script.parts)}" if script.parts else f"model.{call}"

    def apply(self) -> None:
        import torch

        from attnbench.loop.compile import follow_later_edits

        if not self.config.compile.enabled:
            torch.compiler.set_stance("force_eager")
            return
        self._restore_the_guards = follow_later_edits()
        for wrapper, function in self._functions.items():
            wrapper.compiled = function
            wrapper.put_in()

    def undo(self) -> None:
        import torch

        from attnbench.changes.model import Block

        if not self.config.compile.enabled:
            torch.compiler.set_stance("default")
            return
        self._restore_the_guards()
        for wrapper in self._functions:
            wrapper.compiled = None
            if isinstance(wrapper, Block):
                wrapper.take_out()

    @cached_property
    def _functions(self) -> "dict[Wrapper, Function]":
        from attnbench.attention.backend import UnavailableError
        from attnbench.changes.model import MODEL, Block
        from attnbench.loop.compile import blocks_in

        if self.config.compile.scope == "model":
            return {root: self._for_any_size(self._compiled(root), n) for n, root in enumerate(MODEL.roots)}
        stacks = {root: blocks_in(root.module) for root in MODEL.roots}
        if not any(stacks.values()):
            raise UnavailableError("unsupported", "the model keeps no blocks in a ModuleList or a Sequential")
        roots = {root.module for root in MODEL.roots}
        blocks = dict.fromkeys(block for stack in stacks.values() for block in stack if block not in roots)
        # The rest of such a root runs uncompiled, also where the script compiles it.
        functions: dict[Wrapper, Function] = {root: _uncompiled(root.module) for root in stacks if stacks[root]}
        return functions | {wrapper: self._compiled(wrapper) for wrapper in map(Block, blocks)}

    def _for_any_size(self, function: "Function", root: int) -> "Function":
        from attnbench.changes.changing_sizes import marked
        from attnbench.changes.model import MODEL

        sizes = [size for size in MODEL.changing_sizes if size.root == root]
        if not sizes or self.config.compile.dynamic is not None:
            return function

        def call(*arguments: Any, **named: Any) -> Any:
            with marked(sizes, (arguments, named)):
                return function(*arguments, **named)

        return call

    def _compiled(self, wrapper: "Wrapper") -> "Function":
        from attnbench.loop.compile import compiled
        from attnbench.nested import map_tensors

        function = _minding_global_hooks(compiled(_traceable(wrapper.module), self.config.compile), wrapper.module)
        if not self.config.compile.cuda_graphs:
            return function

        def to_keep(output: "Tensor") -> "Tensor":
            """The next replay overwrites a graph's outputs, and the script may keep them, as in a list of losses."""
            return output if output.dtype == wrapper.dtype_that_is_cast else output.clone()

        return lambda *arguments, **named: map_tensors(to_keep, function(*arguments, **named))


def _listed(parts: list[str]) -> str:
    more = f" and {len(parts) - _MOST_PARTS} more" if len(parts) > _MOST_PARTS else ""
    return f"the script calls {', '.join(parts[:_MOST_PARTS])}{more}"


def _minding_global_hooks(function: "Function", module: "nn.Module") -> "Function":
    """A graph that was compiled without hooks on all modules has no guard that would notice one."""
    from attnbench.attention.compat import global_hooks

    compiled_with: tuple[int, ...] | None = None

    def call(*arguments: Any, **named: Any) -> Any:
        nonlocal compiled_with
        hooks = global_hooks()
        if compiled_with is None or not hooks:
            compiled_with = hooks
        if hooks == compiled_with:
            return function(*arguments, **named)
        warnings.warn(_OTHER_HOOKS, stacklevel=1)
        return _uncompiled(module)(*arguments, **named)

    return call


def _uncompiled(module: "nn.Module") -> "Function":
    return getattr(module, "_orig_mod", module)._call_impl


def _traceable(module: "nn.Module") -> "Function":
    """Dynamo starts no graph in torch's own files, so a Sequential needs a function of ours around it."""
    inner = getattr(module, "_orig_mod", module)
    if not type(inner).forward.__module__.startswith("torch."):
        return _uncompiled(module)

    def forward(*arguments: Any, **named: Any) -> Any:
        return inner._call_impl(*arguments, **named)

    # Dynamo keeps its graphs, and counts them towards its limit, for each code.
    forward.__code__ = forward.__code__.replace(co_name=type(inner).__name__)
    return forward
