"""Which GPUs the `system/gpu_*` figures are of under JAX, on a stand-in for a node with four."""

import sys
from types import SimpleNamespace

import jax
import pynvml
import pytest
from jax._src import xla_bridge
from single import python

from steplog.health.system import Gpus

UUIDS = [f"GPU-{letter * 8}" for letter in "abcd"]


@pytest.fixture
def node(monkeypatch):
    """GPU i is 10 i percent busy. The function returned gives JAX some of the visible ones."""

    def unknown(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetHandleByUUID": lambda name: UUIDS.index(name) if name in UUIDS else unknown(),
        "nvmlDeviceGetUUID": UUIDS.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda gpu: pynvml.c_nvmlUtilization_t(gpu=10 * gpu),
        "nvmlDeviceGetMemoryInfo": unknown,
        "nvmlDeviceGetPowerUsage": unknown,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delitem(sys.modules, "torch.cuda", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert jax.devices("cpu")[0].local_hardware_id == 0  # The real thing has what is stood in for.
    monkeypatch.delitem(xla_bridge._backends, "cuda", raising=False)

    def use(indices):
        devices = [SimpleNamespace(local_hardware_id=index) for index in indices]
        backend = SimpleNamespace(local_devices=lambda: devices)
        monkeypatch.setitem(xla_bridge._backends, "cuda", backend)

    return use


@pytest.mark.parametrize(
    ("visible", "used", "percent"),
    [
        (None, [0, 1, 2, 3], 15),
        (None, [2], 20),
        ("3,2", [0, 1], 25),
        ("3,1", [1], 10),
        ("GPU-dddddddd,GPU-b", [0, 1], 20),
        ("MIG-0123", [0], None),
    ],
)
def test_figures_begin_once_jax_uses_gpus_and_are_of_those(
    node, monkeypatch, visible, used, percent
):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = Gpus()
    assert gpus.read() == {}
    node(used)
    assert gpus.read().get("system/gpu_percent") == percent


@pytest.mark.gpu
def test_a_real_gpu_gives_figures_only_once_jax_uses_it(tmp_path):
    script = """
        import os
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        from steplog.health.system import Gpus

        gpus = Gpus()
        assert gpus.read() == {}
        on_gpu = jax.numpy.ones(3).device.platform == "gpu"
        assert ("system/gpu_percent" in gpus.read()) == on_gpu
    """
    python(script, tmp_path)
