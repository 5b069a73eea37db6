"""Sends the script's attention calls to a backend. `as_is` leaves them where they go."""

import json
from functools import cached_property
from typing import TYPE_CHECKING

from attnbench.attention.catalog import AS_IS
from attnbench.changes import AS_IS_IN_WORDS, Change

if TYPE_CHECKING:
    from attnbench.attention.intercept.router import Router


class BackendChange(Change):
    router_kind: "type[Router] | None" = None  # `exec` has one that checks the calls as they come

    @property
    def label(self) -> str:
        """Compiled code keeps a graph for each label."""
        return f"{self.config.attention_name} {json.dumps(self.config.options, sort_keys=True)}"

    @cached_property
    def router(self) -> "Router | None":
        from attnbench.attention.intercept.left_calls import LeftCalls
        from attnbench.attention.intercept.router import Router
        from attnbench.attention.registry import get_backend

        if self.config.attention == AS_IS:
            return None
        backend = get_backend(self.config.attention).with_options(**self.config.options)
        backend.under_max_autotune = self.config.compile.mode == "max-autotune"
        backend.under_cuda_graphs = self.config.compile.cuda_graphs
        router = (self.router_kind or Router)(backend)
        router.plan_while_tracing()
        router.left = LeftCalls()
        return router

    def words(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.config.options.items())
        return AS_IS_IN_WORDS if self.config.attention == AS_IS else f"{self.config.attention_name} attention{options}"

    def apply(self) -> None:
        self._redirect(self.router, self.label)

    def undo(self) -> None:
        self._redirect(None, "")

    def _redirect(self, router: "Router | None", label: str) -> None:
        import torch

        from attnbench.attention.intercept.dispatch import redirect_to

        redirect_to(router, label)
        torch.compiler.config.cache_key_tag = label  # the compiler's own key leaves out which SDPA kernel is allowed
