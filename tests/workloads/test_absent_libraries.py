import pytest

from tests.helpers import tiny_run

MODEL = """
import torch
from xformers.ops import LowerTriangularMask, memory_efficient_attention

class Model(torch.nn.Embedding):
    def __init__(self):
        super().__init__(256, 96)

    def forward(self, input_ids, labels):
        import natten
        from flash_attn import flash_attn_func

        q, k, v = super().forward(input_ids).unflatten(-1, (3, 2, 16)).unbind(2)
        v = memory_efficient_attention(q, k, v, LowerTriangularMask())
        return flash_attn_func(q, k, natten.na1d(q, k, v, 5)).square().mean()
"""


@pytest.mark.slow
@pytest.mark.extended
def test_a_model_is_ranked_without_the_libraries_that_it_imports(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (cell,) = tiny_run(tmp_path / "run", model=f"{tmp_path}/model.py:Model").cells
    assert (cell.status, cell.reason) == ("ok", None)
    assert cell.profile.attention_by_kind_ms.keys() == {"causal", "neighborhood", "default"}
