import contextlib
import gc
import os
from pathlib import Path

# Tests run side by side, and threads that wait for a busy core spin. Set before torch reads it, for children too.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Or each process that compiles for the CPU would start five more, to try its vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

# No test may find, or leave, compiled code in the user's own cache. Models from the hub stay where they are.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from attnbench.attention import compat
from attnbench.attention.intercept.dispatch import redirect_to


def pytest_collection_modifyitems(items):
    gc.freeze()  # all is imported now, and later collections need not look through it
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run `pytest -m alone`"))


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(autouse=True, scope="session")
def _a_cache_of_their_own(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
    redirect_to(None)  # an own model's redirection would outlive its test


@pytest.fixture(autouse=True)
def _one_tile_size_for_fla(request, monkeypatch):
    """Trying them all takes minutes for each shape, and these tests time nothing."""
    parameters = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    if torch.cuda.is_available() and "fla" in parameters:
        monkeypatch.setattr("triton.runtime.Autotuner.prune_configs", lambda tuner, _: tuner.configs[-1:])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True, scope="module")
def _sharing_the_gpu(request):
    """Tests that time nothing run side by side, so they take no turns and do not mind each other's load."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("alone"):
            patch.setattr("attnbench.runner.run._gpus_to_ourselves", lambda run, uuids: contextlib.nullcontext([]))
        yield


@pytest.fixture
def dynamos_own_guards():
    """An earlier test's model may have added to them for this process."""
    torch.compiler.reset()
    compat.set_skipped_guards(on_hooks=True, on_weights=True)
