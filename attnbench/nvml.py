"""A GPU as NVML sees it, from outside of CUDA. Free of torch."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

_QUIET_PERCENT = 10  # a desktop's compositor stays below this
# Utilisation is averaged over up to a second, so our own work lingers in it.
_PATIENCE_SECONDS = 2.5
# NVML's reasons for a lowered clock, by their bits.
_LIMITS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
POWER_CAP = _LIMITS[0x4]  # how a busy card always runs. The others disturb a trial


class Gpu:
    """Each reading is None where NVML does not give it, as under MIG or WSL."""

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError:
            self._handle = None

    def _read(self, query: Callable[[Any], Any]) -> Any:
        try:
            return None if self._handle is None else query(self._handle)
        except pynvml.NVMLError:
            return None

    def driver(self) -> str | None:
        return self._read(lambda _: pynvml.nvmlSystemGetDriverVersion())  # type: ignore[no-any-return]

    def power_limit(self) -> float | None:
        milliwatts = self._read(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        return milliwatts / 1000 if milliwatts else None

    def free_bytes(self) -> int | None:
        memory = self._read(pynvml.nvmlDeviceGetMemoryInfo)
        return None if memory is None else int(memory.free)

    def utilisation(self) -> int | None:
        rates = self._read(pynvml.nvmlDeviceGetUtilizationRates)
        return None if rates is None else int(rates.gpu)

    def limits(self) -> set[str]:
        """What holds its clock down just now."""
        # The package `pynvml` 11 hides nvidia-ml-py's module of that name, and has only the older function.
        newer = getattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", None)
        bits = self._read(newer or pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        return {name for bit, name in _LIMITS.items() if bits & bit}

    def millijoules(self) -> int | None:
        """Since the driver was loaded. The counter moves about every 100 ms."""
        return self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)  # type: ignore[no-any-return]

    def sm_mhz(self) -> int | None:
        return self._read(lambda card: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM))  # type: ignore[no-any-return]

    def is_exclusive(self) -> bool:
        """Whether only one process at a time may have a context on it."""
        return bool(self._read(pynvml.nvmlDeviceGetComputeMode) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)

    def foreign_load(self) -> int:
        """The percentage that others use, or 0. Call it while our own processes are idle.

        Process ids would not tell: in a container, NVML's may be the host's.
        """
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (load := self.utilisation() or 0) > _QUIET_PERCENT:
            if time.monotonic() > deadline:
                return load
            time.sleep(0.02)
        return 0
