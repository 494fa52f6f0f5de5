"""Reading this rank's CPU, memory, GPU and compiler figures."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

_GB = 1e9


class System:
    """Rates are over the time since the last reading. What a machine cannot tell is left out."""

    def __init__(self) -> None:
        import psutil

        self._psutil = psutil
        self._process = psutil.Process()
        self._gpus = Gpus()
        psutil.cpu_percent()
        self._process.cpu_percent()

    def read(self) -> dict[str, float]:
        return {
            "system/cpu_percent": self._psutil.cpu_percent(),
            "system/memory_percent": self._psutil.virtual_memory().percent,
            "system/process_cpu_percent": self._process.cpu_percent(),
            "system/process_memory_gb": self._process.memory_info().rss / _GB,
            **self._gpus.read(),
            **compiler(),
        }


class Gpus:
    """The GPU that torch uses on this rank; under JAX, the mean of the node's."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._handles: list[Any] | None = None

    def _find(self) -> list[Any] | None:
        """Return None while no framework has begun to use a GPU. This never starts CUDA."""
        cuda = sys.modules.get("torch.cuda")
        in_torch = cuda is not None and getattr(cuda, "_initialized", False)
        if not in_torch and "jax" not in sys.modules:
            return None
        import pynvml

        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            if not in_torch:
                return [
                    pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())
                ]
            # By UUID, as CUDA_VISIBLE_DEVICES renumbers them. This thread has no current device.
            assert cuda is not None
            used = max(range(cuda.device_count()), key=cuda.memory_reserved)
            if not cuda.memory_reserved(used):
                return None
            return [
                pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{cuda.get_device_properties(used).uuid}")
            ]
        except pynvml.NVMLError:  # no NVIDIA driver, or a partition of a GPU
            return []

    def read(self) -> dict[str, float]:
        if self._handles is None:
            self._handles = self._find()
        if not self._handles:
            return {}
        nvml = self._nvml
        readers: dict[str, Callable[[Any], float]] = {
            "system/gpu_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "system/gpu_memory_gb": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GB,
            "system/gpu_power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        }
        values = {}
        for name, read in readers.items():
            with contextlib.suppress(nvml.NVMLError):
                values[name] = sum(map(read, self._handles)) / len(self._handles)
        return values


def compiler() -> dict[str, float]:
    """Return torch.compile's running totals, once it has compiled anything."""
    frames = getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COMPILE_COUNTER", {})
    spent = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", {})
    counts = list(frames.values())
    if not counts:
        return {}
    nanoseconds = spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)
    return {
        "system/recompiles": sum(max(0, count - 1) for count in counts),
        "system/compile_seconds": nanoseconds / 1e9,
    }
