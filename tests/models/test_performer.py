import pytest
import torch

from attnbench.models.performer import favor_error, orthogonal_features
from tests.helpers import workload_of


def test_features_are_orthogonal_in_blocks_with_gaussian_lengths():
    features = orthogonal_features(4096, 16, torch.Generator().manual_seed(0))
    gram = features[16:32] @ features[16:32].T
    torch.testing.assert_close(gram, gram.diag().diag(), atol=1e-4, rtol=0)
    assert features.square().sum(1).mean() == pytest.approx(16, rel=0.03)
    assert features.mean(0).abs().max() < 0.06


def test_the_error_falls_with_the_root_of_the_feature_count():
    few, many = (favor_error(count, 16, 0.1, tokens=128) for count in (64, 4096))
    assert many == pytest.approx(few / 8, rel=0.35)
    assert many < 0.05


@pytest.mark.slow
def test_a_redraw_changes_the_loss_without_a_recompile(tmp_path):
    model = {"name": "performer", "preset": "tiny", "redraw_interval": 2}
    workload = workload_of(tmp_path, model=model, data={"seq_len": 32}, attention="linear_chunked", compile="aot_eager")
    arguments = workload.arguments(workload.batches(0)[0])
    losses = [workload.loss(arguments).item()]
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in (1, 2, 3):
            workload.before_step(step)
            losses.append(workload.loss(arguments).item())
    assert losses[0] == losses[1] != losses[2] == losses[3]
