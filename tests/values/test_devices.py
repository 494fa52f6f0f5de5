"""Values that are made of arrays on a device. Nothing here may wait for it."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from single import start, stored

import steplog as sl

PIXELS = np.arange(2 * 3 * 5 * 6, dtype=np.float32).reshape(2, 3, 5, 6) / 255


def values(array):
    """One of each type, from `array`, which moves an array of NumPy's to the device."""
    frames, ramp = array(PIXELS), array(np.float32([0, 0.25, 0.5]))
    return {
        "image": sl.Image(frames[0]),
        "images": [sl.Image(frame) for frame in frames],
        "video": sl.Video(frames),
        "listed": sl.Video(list(frames)),
        "audio": sl.Audio(ramp, 8000),
        "histogram": sl.Histogram(ramp, array(np.int32([3, 4])), sum=ramp[2]),
        "table": sl.Table(
            {
                "x": ramp,
                "y": list(ramp),
                "z": [None, [ramp[1]], ramp],
                "i": [sl.Image(frames[1])] * 3,
            }
        ),
    }


def content(value):
    if isinstance(value, list):
        return list(map(content, value))
    if isinstance(value, sl.Table):
        return value.to_arrow().to_pydict()
    return value if isinstance(value, sl.Histogram) else value.to_numpy().tolist()


def check(run):
    found = {name: content(points[0]) for name, points in stored(run).items()}
    assert found == {name: content(value) for name, value in values(np.asarray).items()}


@contextlib.contextmanager
def no_reading(monkeypatch):
    """Reading a JAX array's values on this thread is an error."""
    here, read = threading.current_thread(), np.asarray

    def asarray(data, *args, **options):
        assert not (isinstance(data, jax.Array) and threading.current_thread() is here)
        return read(data, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(np, "asarray", asarray)
        yield


def test_jax_arrays_are_read_by_the_worker_and_outlive_their_donation(tmp_path, monkeypatch):
    run, given = start(tmp_path), []
    with no_reading(monkeypatch):
        made = values(lambda data: given.append(jnp.array(data)) or given[-1])
        for array in given:
            array.delete()
        run.write(made)
        run.write(made)
    check(run)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_are_copied_without_a_wait(tmp_path, device):
    run, given = start(tmp_path), []
    ready = {data.tobytes(): torch.tensor(data, device=device) for data in _inputs()}
    mode = torch.cuda.set_sync_debug_mode if device == "cuda" else str
    mode("error")
    try:
        made = values(lambda data: given.append(ready[data.tobytes()]) or given[-1])
        for tensor in given:
            tensor.zero_()
        run.write(made)
    finally:
        mode("default")
    check(run)


def _inputs():
    seen = []
    values(lambda data: seen.append(data) or data)
    return seen


def test_what_only_the_device_knows_to_be_wrong_costs_a_warning(tmp_path, caplog):
    run = start(tmp_path)
    bright = sl.Image(jnp.array([[2.0, 0.5]], jnp.bfloat16))
    run.write({"bright": bright, "bad": sl.Histogram(jnp.array([1, 0]), [1]), "loss": 1})
    points = stored(run)
    assert (points["bright"][0].to_numpy().tolist(), points["loss"]) == ([[255, 128]], {0: 1})
    assert "bad" not in points
    assert "got 0.5 to 2" in caplog.text
    assert '"bad" is left out: Histogram: edges must be finite and ascending' in caplog.text
