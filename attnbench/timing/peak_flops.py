"""The FLOP rate that MFU is a share of."""

import time

import torch

from attnbench.profiling.trace import synchronize
from attnbench.results.record import Peak

# Dense bf16 and fp16 TFLOP/s from the data sheets; TF32 has half. Any other name is measured.
_DATA_SHEETS = {
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA B200": 2250,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
}


def peak_flops(dtype: torch.dtype, device: torch.device) -> Peak:
    listed = _DATA_SHEETS.get(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    if listed and dtype != torch.float32:
        return Peak(flops_per_s=listed * 1e12, measured=False)
    if listed and torch.get_float32_matmul_precision() != "highest":
        return Peak(flops_per_s=listed * 0.5e12, measured=False)
    size = 8192 if device.type == "cuda" else 1024
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    fastest, deadline = float("inf"), time.perf_counter() + 1
    for attempt in range(10):
        synchronize(device)
        start = time.perf_counter()
        torch.mm(a, b if attempt % 2 else b.T)  # without bf16 units, a CPU is far slower in one of the two layouts
        synchronize(device)
        fastest = min(fastest, time.perf_counter() - start)
        if attempt and time.perf_counter() > deadline:
            break
    return Peak(flops_per_s=2 * size**3 / fastest, measured=True)
