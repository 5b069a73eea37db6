import subprocess
import sys

import pytest
import torch

from attnbench.attention import register, registry
from attnbench.attention.backend import Library, UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check.examples import example
from attnbench.attention.registry import backend_names, get_backend
from tests.helpers import CPU, ROOT


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def problem(label):
    return example(label, torch.float32, CPU)[0]


def test_what_is_not_named_is_refused():
    register("mine", supports={"causal"})(lambda q, k, v, plan: v)
    get_backend("mine").require(problem("causal"))
    with pytest.raises(UnavailableError, match="it does not do sliding windows or packed documents or grouped"):
        get_backend("mine").require(problem("grouped window packed"))


def test_only_refuses_plain_softmax():
    register("mine", only="linear")(lambda q, k, v, plan: v)
    with pytest.raises(UnavailableError, match="it only does linear attention"):
        get_backend("mine").require(problem("full"))


@pytest.mark.parametrize(
    ("name", "supports", "message"),
    [("sdpa", (), "already is a backend"), ("My Kernel", (), "a-z"), ("mine", {"casual"}, "unknown features")],
)
def test_a_bad_registration(name, supports, message):
    with pytest.raises(ValueError, match=message):
        register(name, supports=supports)(lambda q, k, v, plan: v)


def test_a_library_that_is_absent_is_missing_and_one_that_does_not_load_is_broken(tmp_path, monkeypatch):
    backend = Naive()
    backend.library = Library("some-kernels", "some_kernels", "pip install some-kernels")
    with pytest.raises(UnavailableError, match="pip install some-kernels") as absent:
        backend.load()
    (tmp_path / "some_kernels.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match=r"undefined symbol.*Reinstall it") as broken:
        backend.load()
    assert (absent.value.status, broken.value.status) == ("missing", "broken")


def test_a_package_adds_backends_through_its_entry_points(tmp_path, monkeypatch):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text("[attnbench.backends]\ngood = theirs\nbad = gone\n")
    (tmp_path / "theirs.py").write_text("from attnbench.attention import register\nregister('good')(print)")
    monkeypatch.syspath_prepend(tmp_path)
    assert {"good", "bad"} <= set(backend_names())
    assert get_backend("good").function is print
    with pytest.raises(UnavailableError, match="gone does not load"):
        get_backend("bad")


def test_a_bare_import_makes_no_second_registry():
    done = subprocess.run([sys.executable, "-c", "import attention"], cwd=ROOT, capture_output=True, text=True)
    assert "import this package as `attnbench.attention`" in done.stderr
