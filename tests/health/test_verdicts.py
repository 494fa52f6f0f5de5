"""The rules for an alarm, on a clock that the test moves."""

import sys
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

from steplog.health.notes import Whereabouts
from steplog.health.stalls import Stalls
from steplog.health.stragglers import Stragglers
from steplog.health.system import Gpus


def stall_times(gaps, excuse=""):
    """Return when a run whose steps take `gaps` seconds is found to stall."""
    stalls, ends, found = Stalls(30.0), np.cumsum(gaps), []
    for now in range(int(ends[-1])):
        step = int(ends.searchsorted(now, "right"))
        if stalls.must_ask(step, now):
            stalls.add(0, Whereabouts("", excuse))
        if stalls.verdict({0: step}, step, now):
            found.append(now)
    return found


def test_a_long_start_slow_steps_and_familiar_pauses_are_no_stall():
    assert stall_times([900] + [1] * 50 + [25] + [1] * 50 + [45] + [1] * 5) == []
    assert stall_times([120] * 5 + [600, 120]) == []


def test_each_stall_is_reported_once():
    assert stall_times([1] * 10 + [500] + [1] * 10 + [100]) == [40, 550]


def test_saving_or_compiling_may_take_twenty_times_as_long_and_a_group_any_time():
    assert stall_times([1] * 10 + [500], "slow") == []
    assert stall_times([1] * 10 + [700], "slow") == [610]
    assert stall_times([1] * 10 + [5000], "group") == []


def test_a_rank_that_does_not_answer_is_named():
    stalls = Stalls(30.0)
    for step in range(3):
        stalls.must_ask(step, step)
    assert stalls.must_ask(2, 40)
    stalls.add(0, Whereabouts("here", ""))
    assert stalls.verdict({0: 2, 1: 2}, 2, 41) is None
    assert stalls.verdict({0: 2, 1: 2}, 2, 46).ranks == (1,)


def stragglers_in(milliseconds):
    """`milliseconds` has each period's mean on each rank."""
    stragglers, found = Stragglers(), []
    for step, means in enumerate(milliseconds):
        for rank, mean in enumerate(means):
            stragglers.add(rank, {"forward": (20 * mean, 20)})
        found += [finding.ranks for finding in stragglers.end_period(step)]
    return found


def test_noise_and_passing_slowness_make_no_straggler():
    noisy = np.random.default_rng(0).normal(100, 8, (500, 64))
    noisy[100:104, 7] *= 3
    assert stragglers_in(noisy) == []
    assert stragglers_in([[0.1, 0.9]] * 50) == []


@pytest.mark.parametrize("size", [2, 8])
def test_a_rank_that_stays_slow_is_named_once(size):
    assert stragglers_in([[100] * (size - 1) + [130]] * 50) == [(size - 1,)]


@pytest.fixture
def _torch_uses_its_second_gpu(monkeypatch):
    cuda = SimpleNamespace(
        _initialized=True,
        device_count=lambda: 2,
        memory_reserved=lambda index: index * 10**9,
        get_device_properties=lambda index: SimpleNamespace(uuid=f"uuid{index}"),
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)


@pytest.mark.usefixtures("_torch_uses_its_second_gpu")
def test_gpu_figures_are_of_the_device_in_use_and_skip_what_it_cannot_tell(monkeypatch):
    def unsupported(gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-uuid1": 70}.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda gpu: pynvml.c_nvmlUtilization_t(gpu=gpu),
        "nvmlDeviceGetMemoryInfo": lambda gpu: pynvml.c_nvmlMemory_t(used=3 * 10**9),
        "nvmlDeviceGetPowerUsage": lambda gpu: 250_000,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    expected = {"system/gpu_percent": 70, "system/gpu_memory_gb": 3}
    assert Gpus().read() == expected | {"system/gpu_power_w": 250}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", unsupported)
    assert Gpus().read() == expected


@pytest.mark.usefixtures("_torch_uses_its_second_gpu")
def test_a_gpu_that_the_driver_does_not_know_gives_no_figures_and_no_error():
    assert Gpus().read() == {}


@pytest.mark.gpu
def test_a_real_gpu_gives_all_three_figures():
    import torch

    held = torch.ones(10**8, device="cuda")
    figures = Gpus().read()
    assert figures["system/gpu_memory_gb"] >= held.nbytes / 1e9
    assert figures["system/gpu_power_w"] > 0
    assert 0 <= figures["system/gpu_percent"] <= 100


def test_the_usual_step_is_by_when_steps_ended_and_not_when_they_were_seen():
    stalls = Stalls(30.0)
    for look in range(100):
        step = look * 8 // 10
        stalls.must_ask(step, look * 0.08, 1e9 + step * 0.1)
    assert stalls.must_ask(step, 50)
    stalls.add(0, Whereabouts("here", ""))
    assert "steps take 0.1 s" in stalls.verdict({0: step}, step, 51).message
