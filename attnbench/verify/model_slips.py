"""Looks for slips in the attention calls of the user's own model, or of one that gets the user's own batches."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from attnbench.attention.check.oracle import Oracle
from attnbench.attention.pattern import Pattern
from attnbench.data.batch import Batch
from attnbench.verify.slips import AsGiven, Slips
from attnbench.workloads.base import Workload
from attnbench.workloads.intercepted import InterceptedWorkload
from attnbench.workloads.model_state import unnoticed


def slips_of(workload: Workload, batches: list[Batch]) -> Slips:
    """Make passes that compute no attention: in the model's mode, and in eval mode if it has dropout."""
    slips = Slips()
    if not (isinstance(workload, InterceptedWorkload) and (workload.is_users_code or workload.config.data.own)):
        return slips
    router = workload.router

    def look(attend: Callable[..., Tensor], *given: Any, **operands: Any) -> Tensor:
        pattern: Pattern = given[3]
        slips.look_at(given[0], given[1], pattern, operands)
        return attend(*given, **operands)

    workload.use(Oracle())  # `as_is` would pass the router by
    with (
        unnoticed(workload.module),
        patch.object(router, "backend", AsGiven()),
        patch.object(router, "unfused_as_written", []),  # the notes are about the passes that are timed
        patch.object(router, "attend", partial(look, router.attend)),
        patch.object(router, "attend_between", partial(look, router.attend_between)),
    ):
        for batch in batches:
            workload.record(batch)
        if any(call.problem.pattern.dropout for call in workload.calls_as_written()):
            workload.module.eval()
            workload.record(batches[0])
    workload.use(workload.backend)
    return slips
