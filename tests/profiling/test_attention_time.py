"""What looks into a backend must work with every one."""

import pytest
from torch.profiler import profile

from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.hazards import layout_copies
from tests.helpers import backend_or_skip, subject_of

TEXT = {"batch_size": 2, "seq_len": 256}
VIDEO = {"name": "video", "grid": [4, 8, 8]}


@pytest.mark.parametrize(
    ("name", "model", "data"),
    [
        *((name, {"name": "gpt2"}, TEXT) for name in ("sdpa_efficient", "flex", "flash_attn", "xformers")),
        *((name, {"name": "gpt2"}, TEXT | {"batching": "padded"}) for name in ("sdpa", "torch_varlen", "xformers")),
        ("nested", {"name": "t5", "position": "none"}, TEXT | {"batching": "padded"}),
        *((name, {"name": "t5"}, TEXT) for name in ("sdpa", "flex", "xformers")),
        *((name, VIDEO, {"batch_size": 2}) for name in ("natten", "flex", "naive")),
        *((name, {"name": "performer"}, TEXT) for name in ("linear_chunked", "fast_transformers")),
    ],
)
def test_attention_is_timed_and_its_copies_are_found(name, model, data, device, tmp_path):
    subject = subject_of(tmp_path, device, model={"preset": "tiny"} | model, data=data, attention=name)
    backend = backend_or_skip(name, subject.problems()[0])
    copies = layout_copies(backend, subject.sites(subject.batches(0)[0]))
    assert copies or name != "nested"
    assert not copies or name not in ("flash_attn", "flex")
    assert min(AttentionTimer(subject, backend).measure()) > 0


def test_the_compiler_cannot_share_scores_between_the_two_calls_with_a_bias(tmp_path):
    """Or a further layer would seem to cost one matmul, and attention's share would be half of what it is."""
    matmuls = {}
    for mode in ("eager", "aot_eager"):
        model = {"name": "t5", "preset": "tiny"}
        subject = subject_of(tmp_path, model=model, data=TEXT, attention="naive", compile=mode)
        timer = AttentionTimer(subject, backend_or_skip("naive", subject.problems()[0]))
        with profile() as trace:
            timer.measure()
        matmuls[mode] = sum(event.name in ("aten::bmm", "aten::baddbmm") for event in trace.events())
    assert matmuls["aot_eager"] == matmuls["eager"] > 0
