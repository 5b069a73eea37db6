"""Which backends lose their row, by their time on a script's calls alone."""

import pytest

from attnbench.processes.messages import AttentionAlone
from attnbench.runner.first_answer import why_it_cannot_win

AS_IS = AttentionAlone(10, 5, frozenset({"cudnn"}))


@pytest.mark.parametrize(
    ("ms", "launch_ms", "kernel", "reason"),
    [
        (9.5, 5, "cudnn", "those very kernels"),
        (8, 5, "cudnn", None),  # as when it drops a needless mask
        (10.9, 5, "flash", None),
        (12, 5, "flash", "1.2× as long"),
        (12, 2, "flash", None),  # it may win where the host sets the pace
        (7, 90, "flash", None),
        (7, 110, "flash", "longer to launch"),
    ],
)
def test_only_what_cannot_win_is_left_out(ms, launch_ms, kernel, reason):
    why = why_it_cannot_win(AttentionAlone(ms, launch_ms, frozenset({kernel})), AS_IS, margin=0.1, step_ms=100)
    assert reason in why if reason else why is None


def test_a_slow_path_is_named():
    alone = AttentionAlone(15, 5, frozenset(), ("on CPU, dropout rules out its fused kernel",))
    assert "(on CPU, dropout rules out" in why_it_cannot_win(alone, AS_IS, margin=0.1, step_ms=100)
