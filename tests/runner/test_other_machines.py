"""Cards, clusters and builds that no test has. Their properties are faked, and our decisions are real."""

import os
import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pynvml
import pytest
import torch
from torch.torch_version import TorchVersion

from attnbench import host
from attnbench.attention import Lengths, Neighborhood, Pattern
from attnbench.attention.backend import Backend, UnavailableError
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend
from attnbench.cli import main
from attnbench.errors import InputError
from attnbench.loop.trainer import TrainingModule
from attnbench.nvml import Gpu
from attnbench.processes import child
from attnbench.processes.launchers import launched_rank
from attnbench.processes.worker import failure_of
from attnbench.profiling.kernels import families
from attnbench.profiling.trace import DeviceType, Trace, _add_gpu_work
from attnbench.runner import run as runner
from attnbench.timing.peak_flops import peak_flops
from attnbench.verify.backends import usable_card
from tests.helpers import CPU, QUICK, TINY, tiny_run, workload_of

CUDA = torch.device("cuda", 0)
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
# In place of FlashAttention 4's kernels, the switch spoils SDPA. So only a row that has it switched back can pass.
SWITCHING = """
import types

import torch
from torch.nn import attention, functional

from attnbench.attention import register

sdpa = functional.scaled_dot_product_attention


def switch():
    spoiled = torch.library.Library("aten", "IMPL")
    spoiled.impl("_scaled_dot_product_flash_attention_for_cpu", lambda *arguments, **named: 1 / 0, "CPU")
    return types.SimpleNamespace(remove=spoiled._destroy)


attention.register_flash_attention_impl("spoiled", register_fn=switch)
attention.activate_flash_attention_impl("spoiled")


@register("switched", supports={"causal"})
def switched(q, k, v, plan):
    assert attention.current_flash_attention_impl() == "spoiled"
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=plan.scale).transpose(1, 2)
"""


@pytest.fixture
def card(monkeypatch):
    def fake(major, minor, built=CUDA_13):
        properties = SimpleNamespace(name="Card", major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, minor))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)

    return fake


@pytest.fixture
def build(monkeypatch):
    def fake(version, cuda):
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return fake


@pytest.mark.parametrize(
    ("capability", "built", "refusal"),
    [
        ((7, 0), CUDA_13, "no kernels for the Card.*cu126"),
        ((8, 9), CUDA_13, None),
        ((12, 0), ["sm_80", "sm_90a"], "Install a newer torch"),
        ((12, 0), ["sm_80", "compute_90"], None),
    ],
)
def test_a_card_that_torch_has_no_kernels_for(capability, built, refusal, card):
    card(*capability, built)
    if refusal:
        with pytest.raises(InputError, match=refusal):
            usable_card(0)
    else:
        assert usable_card(0).name == "Card"


def test_an_old_driver_and_rocm(monkeypatch):
    def start(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    monkeypatch.setattr(torch.cuda, "get_device_properties", start)
    with pytest.raises(InputError, match=r"too old.*cu126.*device=cpu"):
        usable_card(0)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(InputError, match="ROCm"):
        usable_card(0)


def test_windows_is_refused_at_once(monkeypatch, capsys):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(SystemExit, match="2"):
        main(["run", "quickstart"])
    assert "WSL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "capability", "problem", "refusal"),
    [
        ("xformers", (10, 0), Problem(Pattern(bias="dense"), 1, 1, 64, 64, torch.bfloat16, CUDA), "ends with Hopper"),
        ("xformers", (12, 0), Problem(Pattern(), 1, 1, 64, 64, torch.float32, CUDA), "ends with Hopper"),
        ("xformers", (10, 0), Problem(Pattern(causal=True), 1, 1, 64, 64, torch.bfloat16, CUDA), ""),
        ("xformers", (9, 0), Problem(Pattern(bias="dense"), 1, 1, 64, 64, torch.float32, CUDA), ""),
        ("flash_attn", (8, 9), Problem(Pattern(dropout=0.1), 1, 1, 256, 256, torch.bfloat16, CUDA), "over 192"),
        ("flash_attn", (8, 0), Problem(Pattern(dropout=0.1), 1, 1, 256, 256, torch.bfloat16, CUDA), ""),
    ],
)
def test_what_a_library_lacks_on_some_cards(name, capability, problem, refusal, card):
    card(*capability)
    assert [refusal in reason for reason in get_backend(name).refuse(problem)] == [True] * bool(refusal)


@pytest.mark.parametrize(
    ("name", "version", "cuda", "words"),
    [
        ("flash_attn", "2.13.0", "13.0", "pip install flash-attn --no-build-isolation"),
        ("flash_attn", "2.14.1+cu130", "13.0", "pip install git+https://github.com/Dao-AILab/flash-attention --no-b"),
        ("flash_attn_3", "2.13.0", "12.6", "/whl/cu126"),
        ("fast_transformers", "2.14.1", "13.0", "NVCC_APPEND_FLAGS=-arch=compute_75 pip install"),
        ("natten", "2.11.0+cu128", "12.8", "pip install natten==0.21.7+torch2110cu128 -f "),
        ("natten", "2.14.1", "13.0", "pip install torch==2.13.0 && pip install natten==0.21.7+torch2130cu130"),
    ],
)
def test_install_advice_fits_torch_and_its_cuda(name, version, cuda, words, build):
    build(version, cuda)
    assert words in get_backend(name).install_command()


@pytest.mark.parametrize(("cuda", "needs_a_runtime"), [("13.0", True), ("12.8", False)])
def test_xformers_without_its_kernels_is_broken(cuda, needs_a_runtime, build, monkeypatch):
    build("2.14.1", cuda)
    library, failure = ModuleType("xformers"), RuntimeError()
    failure.__cause__ = OSError("libcudart.so.12: cannot open shared object file")
    library._has_cpp_library, library._cpp_lib = False, SimpleNamespace(_cpp_library_load_exception=failure)
    monkeypatch.setitem(sys.modules, "xformers", library)
    monkeypatch.setattr(Backend, "load", lambda backend: None)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(UnavailableError, match="libcudart") as raised:
        get_backend("xformers").load()
    assert (raised.value.status, "nvidia-cuda-runtime-cu12" in str(raised.value)) == ("broken", needs_a_runtime)


@pytest.mark.parametrize(
    ("version", "cudnn", "causal", "empty"),
    [
        ("2.13.0", 92400, False, True),
        ("2.14.1", 92400, False, False),
        ("2.14.1", 92400, True, True),
        ("2.16.0", 92400, True, False),
        ("2.16.0", 92500, True, True),
    ],
)
def test_no_empty_document_reaches_a_cudnn_that_cannot_take_it(version, cudnn, causal, empty, build, monkeypatch):
    build(version, "13.0")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    problem = Problem(Pattern(causal=causal), 1, 1, 64, 64, batching="packed")
    plan = get_backend("torch_varlen").plan(problem, Lengths.packed([[200, 56]], 256))
    assert (plan.cu_seqlens.diff() == 0).any() == empty


def test_nattens_kernel_for_blackwell_and_that_cards_peak(monkeypatch):
    name = "void cutlass::device_kernel<cutlass::fna::kernel::Sm100FnaFwdKernelTmaWarpspecialized<natten::X>>()"
    assert [kernels.family for kernels in families([name])] == ["NATTEN blackwell"]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA B200")
    assert not peak_flops(torch.bfloat16, CUDA).measured


@pytest.mark.parametrize(("capability", "accepted"), [((10, 0), True), ((9, 0), False), ((12, 0), False)])
def test_the_tiles_of_nattens_kernel_for_blackwell_can_be_set(capability, accepted, card, monkeypatch):
    card(*capability)
    calls, library = [], ModuleType("natten")
    library.na1d = library.na2d = library.na3d = lambda q, k, v, **named: calls.append(named) or v
    monkeypatch.setitem(sys.modules, "natten", library)
    backend = get_backend("natten_blackwell").with_options(q_tile=(16, 16), kv_tile=(8, 16))
    problem = Problem(Pattern(neighborhood=Neighborhood((8, 8), (3, 3))), 1, 1, 64, 64, torch.bfloat16, CUDA)
    assert (not backend.limits.refuse_here(problem)) == accepted
    backend.call(*torch.zeros(3, 1, 64, 1, 64), backend.plan(replace(problem, device=CPU), Lengths.fixed(1, 64)))
    assert [(x["backend"], x["q_tile_shape"], x["kv_tile_shape"]) for x in calls] == [
        ("blackwell-fna", (16, 16), (8, 16))
    ]


@pytest.mark.slow
def test_a_plugin_that_switches_torchs_flash_kernels_changes_no_other_row(tmp_path):
    (tmp_path / "switching.py").write_text(SWITCHING)
    config = {"plugins": [str(tmp_path / "switching.py")], "sweep": {"attention": ["sdpa", "switched"]}}
    assert [(cell.status, cell.reason) for cell in tiny_run(tmp_path / "run", **config).cells] == [("ok", None)] * 2


@pytest.mark.parametrize(("strategy", "unscales"), [("fsdp", True), ("ddp", False)])
def test_under_fsdp_all_ranks_hear_of_an_overflow_without_clipping_too(strategy, unscales, tmp_path):
    workload = workload_of(tmp_path, model=TINY["model"], data=TINY["data"], train={"clip": 0})
    workload.config = workload.config.model_copy(update={"strategy": strategy})
    module, unscaled = TrainingModule(workload), []
    module.trainer = SimpleNamespace(precision_plugin=SimpleNamespace(scaler=SimpleNamespace(unscale_=unscaled.append)))
    module.on_before_optimizer_step(module.configure_optimizers())
    assert bool(unscaled) == unscales


@pytest.mark.parametrize(("has", "lacks"), [("Event", "Throttle"), ("Throttle", "Event")], ids=["CUDA 14", "pynvml 11"])
def test_what_nvml_says_of_the_clock_and_of_the_compute_mode(has, lacks, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: "card")
    monkeypatch.delattr(pynvml, f"nvmlDeviceGetCurrentClocks{lacks}Reasons")
    reasons = pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
    monkeypatch.setattr(pynvml, f"nvmlDeviceGetCurrentClocks{has}Reasons", lambda card: reasons)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", lambda card: pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    assert (Gpu("GPU-1").limits(), Gpu("GPU-1").is_exclusive()) == ({"power cap", "power brake"}, True)


def test_nccl_kernels_are_no_part_of_a_phase():
    def kernel(name):
        figures = {"name": name, "device_type": DeviceType.CUDA, "is_user_annotation": False, "duration_ns": 10**6}
        figures |= {"correlation_id": 0, "start_ns": 0}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in figures.items()})

    _add_gpu_work(trace := Trace(), [kernel("gemm"), kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL")], 1)
    assert trace.phases_ms == {"forward": 1}


@pytest.mark.slow
def test_a_card_in_exclusive_mode_gets_one_process_at_a_time(tmp_path, monkeypatch):
    survey, start, close, alive, most = runner.survey, child.Child.__init__, child.Child.close, set(), []

    def exclusive(*arguments):
        (found := survey(*arguments)).environment.device.exclusive = True
        return found

    def started(process, *arguments, **named):
        alive.add(process)
        most.append(len(alive))
        start(process, *arguments, **named)

    monkeypatch.setattr(runner, "survey", exclusive)
    monkeypatch.setattr(child.Child, "__init__", started)
    monkeypatch.setattr(child.Child, "close", lambda process: (close(process), alive.discard(process))[0])
    cells = tiny_run(tmp_path, sweep={"attention": ["sdpa", "naive"]}, measure=QUICK).cells
    assert ([cell.status for cell in cells], max(most)) == (["ok", "ok"], 1)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "50000 100000",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": "900",
                "job/memory.stat": "anon 200\nfile 600",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "900",
                "memory/job/memory.stat": "total_rss 200",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_a_cgroups_limits(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_MOUNT", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "membership")
    assert (host.cores(), host.available_bytes()) == (1, 700)


def test_a_clusters_usual_mistakes_are_named(monkeypatch):
    assert "GLOO_SOCKET_IFNAME" in failure_of(RuntimeError("Gloo connectFullMesh failed with no error")).reason
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(InputError, match="--ntasks-per-node"):
        launched_rank()
