"""Which backends lose their row, by their time on a script's calls alone."""

from types import SimpleNamespace

import pytest

from attnbench.processes.messages import AttentionAlone
from attnbench.results.record import Check
from attnbench.runner.first_answer import that_cannot_win, why_it_cannot_win
from tests.results.made_up import planned

AS_IS = AttentionAlone(10, 5, frozenset({"cudnn"}))


@pytest.mark.parametrize(
    ("ms", "launch_ms", "kernel", "reason"),
    [
        (9.5, 5, "cudnn", "those very kernels"),
        (9.5, 2, "cudnn", "those very kernels"),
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


ALONE = {
    "sdpa": (8, 2, "cudnn"),
    "sdpa_cudnn": (7.9, 2, "cudnn"),
    "nested": (6, 40, "torch's flash"),
    "torch_varlen": (6, 1, "torch's flash"),
    "flash_attn": (5.5, 3, "flash 2"),
    "flash_attn_3": (4, 3, "flash 3"),
    "xformers": (4, 5, "flash 3"),
}


def rows(times=ALONE, *, shapes_change=False, written_out=False, **outcomes):
    """The backends that keep a row, and the reasons of the others."""
    as_is, *cells = planned({"script": {"command": ["true"]}}, backends=list(times)).cells
    found = {as_is.id: AS_IS}
    for cell in cells:
        ms, launch_ms, kernel = times[name := cell.config.attention]
        found[cell.id] = AttentionAlone(ms, launch_ms, frozenset({kernel}))
        cell.status = "wrong" if outcomes.get(name) == "wrong" else "pending"
        cell.check = Check(operator=0, model=0, fragile=["it"]) if outcomes.get(name) == "fragile" else None
    recorded = SimpleNamespace(tuned_compile=False, step_ms=100, is_uneven=shapes_change)
    recorded.written_out, recorded.habits = written_out, SimpleNamespace(device="cuda")
    reasons = that_cannot_win([as_is, *cells], found, recorded)
    kept = {cell.config.attention for cell in cells if cell.id not in reasons and cell.status == "pending"}
    return kept, {cell.config.attention: reasons[cell.id] for cell in cells if cell.id in reasons}


def test_a_backend_that_cannot_beat_another_gets_no_row():
    kept, reasons = rows()
    assert kept == {"flash_attn_3", "torch_varlen"}  # the second is slower, but quicker to launch
    assert reasons["xformers"] == "flash_attn_3 runs those very kernels"
    assert reasons["nested"] == "torch_varlen runs those very kernels"
    assert reasons["sdpa_cudnn"] == "sdpa runs those very kernels"
    assert reasons["flash_attn"].endswith("1.4× as long as flash_attn_3")


def test_a_backend_that_is_wrong_or_fragile_takes_no_others_row():
    assert rows(flash_attn_3="wrong")[0] >= {"xformers"}
    assert rows(flash_attn_3="wrong", xformers="wrong")[0] >= {"flash_attn"}
    assert rows(flash_attn_3="fragile")[0] >= {"flash_attn_3", "flash_attn"}


def test_where_shapes_change_the_quickest_other_kernels_keep_a_row():
    slow = {"sdpa_efficient": (20, 5, "efficient"), "flash_attn": (15, 5, "flash 2")}
    assert (rows(slow)[0], rows(slow, shapes_change=True)[0]) == (set(), {"flash_attn"})


def test_the_scripts_own_kernels_keep_a_row_if_other_attention_is_written_out():
    same = {"sdpa": (9.5, 5, "cudnn")}
    assert (rows(same)[0], rows(same, written_out=True)[0]) == (set(), {"sdpa"})
