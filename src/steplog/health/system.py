"""Reading this rank's CPU, memory, GPU and compiler figures."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from steplog._base.libraries import gpu_uuid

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
    """The GPU that torch uses on this rank; under JAX, the mean of this process's."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._handles: list[Any] | None = None

    def _find(self) -> list[Any] | None:
        """Return None while no framework has begun to use a GPU. This never starts CUDA."""
        names = _gpus_of_torch() or _gpus_of_jax()
        if not names:
            return None
        import pynvml

        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            return list(map(self._handle, names))
        except pynvml.NVMLError:  # no NVIDIA driver, or a partition of a GPU
            return []

    def _handle(self, name: str) -> Any:
        """Look up a name as CUDA_VISIBLE_DEVICES has them: an index, a UUID or a UUID's start."""
        nvml = self._nvml
        if name.isdecimal():
            return nvml.nvmlDeviceGetHandleByIndex(int(name))
        try:
            return nvml.nvmlDeviceGetHandleByUUID(name)
        except nvml.NVMLError:
            for gpu in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
                if nvml.nvmlDeviceGetUUID(gpu).startswith(name):
                    return gpu
            raise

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


def _gpus_of_torch() -> list[str]:
    cuda: Any = sys.modules.get("torch.cuda")
    if not getattr(cuda, "_initialized", False):
        return []
    # By UUID, as CUDA_VISIBLE_DEVICES renumbers them. This thread has no current device.
    used = max(range(cuda.device_count()), key=cuda.memory_reserved)
    return [f"GPU-{gpu_uuid(cuda, used)}"] if cuda.memory_reserved(used) else []


def _gpus_of_jax() -> list[str]:
    # `jax.local_devices()` would start the back end, which takes most of each GPU's memory.
    backend = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}).get("cuda")
    if backend is None:
        return []
    indices = [device.local_hardware_id for device in backend.local_devices()]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for index, name in enumerate(visible.split(",")) if index in indices]
    return list(map(str, indices))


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
