"""Notes the autocast under which a call ran, so that it can be repeated under the same one."""

import torch


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """None where autocast is off."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocast_to(device_type: str, dtype: torch.dtype | None) -> torch.autocast:
    """None switches autocast off."""
    return torch.autocast(device_type, dtype, enabled=dtype is not None)
