import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch

from attnbench.attention import register, registry
from attnbench.attention.backend import Kernels, Library, UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.catalog import BUILT_IN, FEATURES, Option
from attnbench.attention.check.examples import example
from attnbench.attention.problem import Problem
from attnbench.attention.registry import backend_names, get_backend
from attnbench.errors import InputError
from attnbench.profiling.kernels import families
from tests.helpers import CPU, ROOT, cells_of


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
    ("name", "keywords", "message"),
    [
        *((name, {}, "already is a backend") for name in ("sdpa", "flash_attn_3", "as_is", "best", "all")),
        ("My Kernel", {}, "a-z"),
        ("mine", {"supports": {"casual"}}, "unknown features"),
        ("mine", {"supports": "causal"}, "`supports` is a set"),
        ("mine", {"supports": {"cuda": "causal"}}, "`supports` is a set"),
        ("mine", {"supports": {"causal": False}}, "`supports` is a set"),
        ("mine", {"only": {"linear"}}, "`only` is one feature"),
    ],
)
def test_a_bad_registration(name, keywords, message):
    with pytest.raises(ValueError, match=message):
        register(name, **keywords)(lambda q, k, v, plan: v)


@pytest.mark.parametrize(("label", "gets_mask"), [("causal padded", False), ("padded", True)])
def test_a_plugin_gets_a_mask_only_where_causal_does_not_say_it_all(label, gets_mask):
    register("mine", supports={"causal", "padded", "mask"})(lambda q, k, v, plan: v)
    plan = get_backend("mine").plan(*example(label, torch.float32, CPU))
    assert (plan.mask is not None) == gets_mask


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


def test_no_backend_claims_a_feature_that_it_does_not_list(monkeypatch):
    monkeypatch.setitem(FEATURES, "novelty", "novelties")
    monkeypatch.setattr(Problem, "features", frozenset({"novelty"}))
    for name, file in BUILT_IN.items():
        with pytest.raises(UnavailableError, match=r"it does not do novelties|it only does"):
            get_backend(name).require(problem("full"))
        assert "FEATURES)" not in (ROOT / f"attention/backends/{file}.py").read_text().replace("_FEATURES", "")


def test_a_plugin_says_all_that_a_built_in_backend_can():
    library, family = Library("numpy", "numpy", "pip install numpy"), Kernels("mine", "^my_kernel")
    register(
        "mine",
        supports={"cpu": {"causal", "padded"}},
        max_head_dim=64,
        library=library,
        kernels=[family],
        options={"stages": Option(int, "Of the pipeline", 2)},
        tunes_itself=True,
        unpads=True,
        refuse=lambda problem: ["too many heads"] if problem.heads > 4 else [],
        prepare=lambda plan, problem, lengths: lengths.documents,
    )(lambda q, k, v, plan: v)
    backend, (padded, lengths) = get_backend("mine"), example("causal padded", torch.float32, CPU)
    plan = backend.with_options(stages=3).plan(padded, lengths)
    assert (plan.state, plan.backend.option("stages"), backend.option("stages")) == ([197, 1, 130], 3, 2)
    assert len(plan.order.enter(torch.zeros(4, 197))) == 1
    assert families(["my_kernel<64>", "other"]) == {family: ["my_kernel<64>"]}
    assert (backend.library.version(), backend.tunes_itself) == (version("numpy"), True)
    for change, reason in [({"qk_dim": 128}, "at most 64 channels"), ({"heads": 8, "kv_heads": 8}, "too many heads")]:
        with pytest.raises(UnavailableError, match=reason):
            backend.require(replace(padded, **change))
    for options, message in [
        ({"warps": 4}, "no option warps. It has: stages"),
        ({"stages": "2"}, "takes a whole number, not '2'"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.with_options(**options)


@pytest.mark.parametrize(
    ("kernel", "family"),
    [
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64>>", "flash"),
        ("void flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64>>", "flash-attn"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "cuDNN"),
        ("triton_tem_fused_flex_attention_0", "flex"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_flash_0", None),
    ],
)
def test_a_kernel_belongs_to_one_family(kernel, family):
    assert [each.family for each in families([kernel])] == ([family] if family else [])


def test_a_backend_that_tunes_itself_can_forget_its_choices_and_keeps_its_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (tmp_path / "hash").mkdir()
    for name in ("kernel.autotune.json", "kernel.cubin"):
        (tmp_path / "hash" / name).touch()
    get_backend("fla").forget_tuning()
    assert [file.name for file in (tmp_path / "hash").iterdir()] == ["kernel.cubin"]


def test_a_package_that_uses_a_built_in_name_stops_a_run_of_that_name(tmp_path, monkeypatch):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text("[attnbench.backends]\nflash_attn_3 = theirs\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert len(cells_of({"model": "gpt2"}, "attention=sdpa")) == 1
    with pytest.raises(InputError, match=r'theirs has a backend "flash_attn_3".*Rename'):
        cells_of({"model": "gpt2"}, "attention=flash_attn_3")
