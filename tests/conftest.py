import os

# Tests run side by side, and threads that wait for a busy core spin. Set before torch reads it, for children too.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from attnbench.attention.target import TARGET


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
    TARGET.router = None  # an own model's redirection would outlive its test


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
