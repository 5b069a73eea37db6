"""Recognises attention kernels by name."""

import re
from collections.abc import Iterable

# The first match counts.
_FAMILIES = {
    "flash": r"pytorch_flash::",
    "flash-attn 3": r"flash::.*(FlashAttn|enable_sm90)",
    "flash-attn": r"flash::flash_",
    "cuDNN": r"cudnn.*(sdpa|fmha|flash)",
    "NATTEN hopper": r"natten.*(Sm90|[Hh]opper)|cutlass::fna::",
    "NATTEN cutlass": r"\bfna\dd_",
    "efficient": r"fmha_cutlass[FB]",
    "flex": r"^triton_tem_.*flex_attention|^triton_flex_attention",
    "fast-transformers": r"nvidia::lmha|causal_dot_(product|backward)",
    "fla": r"^chunk_(fwd|bwd)_kernel",
    "fused_bias": r"^_fused_bias_",
    "fused_linear": r"^_fused_linear_",
    "CPU flash": r"^aten::_scaled_dot_product_flash_attention_for_cpu",
}
# Inductor names its own elementwise kernels after their neighbours.
_GENERATED = re.compile(r"triton_(poi|red|per)_")


def family_of(kernel: str) -> str | None:
    if _GENERATED.match(kernel):
        return None
    return next((family for family, pattern in _FAMILIES.items() if re.search(pattern, kernel)), None)


def short_name(kernel: str) -> str:
    """Without the return type, template arguments and parameters."""
    name = re.sub(r"^void |\(anonymous namespace\)::", "", kernel)
    # CUTLASS has one launcher for everything, with the kernel as its argument.
    return re.split(r"[<(]", re.sub(r"^cutlass::device_kernel\w*<", "", name))[0].strip()


def families(kernels: Iterable[str]) -> list[str]:
    return sorted({family for kernel in kernels if (family := family_of(kernel))})
