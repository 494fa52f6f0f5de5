"""The copy protocol of CUDA streams, on a stream whose copies the test completes by hand."""

import contextlib
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from single import python, start, stored

import steplog as sl
from steplog import devices
from steplog.devices import pinned, slabs
from steplog.runners.data.collation import to_device

FULL = slabs.CAPACITY


class Stream:
    """A copy to the host sees its source as of its place in the stream, and lands when told."""

    def __init__(self):
        self.copies = deque()
        self.capturing = False
        self.after_copy = []
        self.pinned = []

    def empty(self, *size, pin_memory=False, real=torch.empty, **options):
        tensor = real(*size, **options)
        if pin_memory:
            self.pinned.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def copy(self, target, source, non_blocking=False):
        if not non_blocking:
            return torch._C.TensorBase.copy_(target, source)
        self.copies.append((target, source.clone()))
        if self.after_copy:
            self.after_copy.pop()()
        return target

    def land(self, count=None):
        for _ in range(len(self.copies) if count is None else count):
            self.copy(*self.copies.popleft())


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    stream.lane = slabs.Lane(torch.device("cpu"), torch.float32, stream)
    monkeypatch.setattr(torch, "empty", stream.empty)
    monkeypatch.setattr(pinned, "_returned", {})  # A real GPU must not get this memory.
    monkeypatch.setattr(slabs, "lane_of", lambda tensor: stream.lane)
    monkeypatch.setattr(slabs.Lane, "on_stream", lambda self: contextlib.nullcontext())
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *a, **k: stream.copy(*a, **k))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.capturing)
    yield stream
    devices.ship()
    stream.land()
    assert all(storage() is not None for storage in stream.pinned), "pinned memory was freed"


class OnGpu(torch.Tensor):
    is_cpu, is_cuda = False, True


def put(*numbers):
    return [devices.capture_scalar(torch.tensor(float(number))) for number in numbers]


def results(pendings):
    return [pending.result() if pending.ready() else None for pending in pendings]


def test_a_value_is_ready_only_once_the_count_behind_it_has_landed(stream):
    values = put(1, 2)
    devices.ship()
    values += put(3)
    devices.ship()
    for expected in ([None] * 3, [1, 2, None], [1, 2, None], [1, 2, 3]):
        stream.land(1)
        assert results(values) == expected


def test_memory_that_is_used_again_shows_no_old_value(stream):
    memories = set()
    for first in range(0, 10 * FULL, FULL):
        values = put(*range(first, first + FULL))
        memories.add(values[0]._slab.memory)
        devices.ship()
        assert results(values) == [None] * FULL
        stream.land()
        assert results(values) == list(range(first, first + FULL))
    assert len(memories) == 2


def test_a_slab_that_is_dropped_in_flight_is_not_used_again(stream):
    put(*[-1] * FULL)
    values = put(*range(FULL + 1))
    stream.land(2)
    assert results(values) == [None] * (FULL + 1)
    devices.ship()
    stream.land()
    assert results(values) == list(range(FULL + 1))


def test_a_value_that_is_logged_in_the_middle_of_shipping_goes_with_the_next(stream):
    values = put(1)
    stream.after_copy.append(lambda: values.extend(put(2)))
    for expected in ([1, None], [1, 2]):
        devices.ship()
        stream.land()
        assert results(values) == expected


def test_nothing_is_shipped_into_a_graph_capture(stream):
    values = put(1)
    for stream.capturing, expected in ((True, [None]), (False, [1])):
        devices.ship()
        stream.land()
        assert results(values) == expected


def test_a_stalled_device_holds_up_no_call(stream, tmp_path):
    run = start(tmp_path)
    for step in (1.0, 2.0, 3.0):
        value = torch.tensor(step)
        sl.log_dict(dict.fromkeys(["a", *map(str, range(FULL)), "f"], value), weight=value)
        with sl.group("val"):
            sl.log_summed("n", value)
        run.step()
        run.write({"written": value})
    assert not run.latest
    stream.land()
    points = stored(run)
    assert points["a"] == points["f"] == points["written"] == {1: 1, 2: 2, 3: 3}
    assert points["val/n"] == {0: 1, 1: 2, 2: 3}


@pytest.mark.parametrize("lands", [True, False])
def test_pinned_memory_is_never_freed_and_is_used_again_once_its_copy_has_landed(stream, lands):
    def drop_values():
        for _ in range(10):
            put(*range(FULL))
            devices.capture_array(torch.ones(3000).as_subclass(OnGpu))
            devices.bin_values(torch.ones(3).as_subclass(OnGpu))
            devices.ship()
            if lands:
                stream.land()

    drop_values()
    stream.land()
    drop_values()
    stream.land()
    made = len(stream.pinned)
    drop_values()
    assert len(stream.pinned) == made


def test_an_array_that_is_dropped_in_flight_does_not_land_in_a_later_one(stream):
    devices.capture_array(torch.zeros(5000).as_subclass(OnGpu))
    late = stream.copies.pop()  # As if on a slower stream.
    kept = devices.capture_array(torch.ones(5000).as_subclass(OnGpu))
    devices.ship()
    stream.land()
    stream.copy(*late)
    assert kept.result().tolist() == [1] * 5000


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_an_array_stays_as_it_arrived_when_its_memory_is_used_again(stream, dtype, shape):
    arrived = []
    for index in range(50):
        with torch.inference_mode(index % 3 == 0):
            value = torch.full(shape, index == 0, dtype=dtype).as_subclass(OnGpu)
            pending = devices.capture_array(value)
        devices.ship()
        stream.land()
        assert pending.ready()
        arrived.append(pending.result())
    expected = [torch.full(shape, index == 0, dtype=dtype) for index in range(50)]
    torch.testing.assert_close(arrived, expected)


def test_batches_reach_the_gpu_whole_through_pinned_memory_that_is_used_again(stream, monkeypatch):
    uploads = []

    def to(host, device, non_blocking):
        uploads.append((torch.empty_like(host), host))
        return uploads[-1][0]

    def record_event():
        last = uploads[-1]
        return SimpleNamespace(query=lambda: all(each is not last for each in uploads))

    current = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    monkeypatch.setattr(torch.Tensor, "to", to)
    batches = [torch.rand(8, 32, 32, 3).permute(0, 3, 1, 2) for _ in range(3)]
    for _ in range(2):
        moved = [to_device({"x": each}, torch.device("cuda"))["x"] for each in batches]
        while uploads:
            stream.copy(*uploads.pop())
        torch.testing.assert_close(moved, batches, check_stride=True)
        assert len(stream.pinned) == 3


def test_pinned_memory_is_not_freed_at_exit_either(tmp_path):
    script = """
        import os, torch
        from steplog.devices import pinned

        class Fatal(torch.Tensor):
            def __del__(self, exit=os._exit):
                exit(134)

        torch.empty = lambda size, **_: torch.zeros(size, dtype=torch.uint8).as_subclass(Fatal)
        pinned.take(10).give_back(lambda: False)
        pinned.take(10)
    """
    python(script, tmp_path)


def test_shipping_from_a_thread_that_chose_no_gpu_makes_no_context_on_gpu_0(monkeypatch):
    """torch's own context managers run over a driver in which setting a device makes a context."""
    current, contexts = [0], {1}

    def exchange(index, makes_context=True):
        former, current[0] = current[0], index
        contexts.update([index] if makes_context else [])
        return former

    def stream_of(device=None):
        index = current[0] if device is None else device.index
        return SimpleNamespace(device=torch.device("cuda", index), device_index=index)

    driver = {
        "current_device": lambda: current[0],
        "current_stream": stream_of,
        "set_stream": lambda stream: exchange(stream.device_index),
        "_exchange_device": exchange,
        "_maybe_exchange_device": lambda index: exchange(index, makes_context=False),
        "_get_device_index": lambda device, *_, **__: getattr(
            device, "index", device or current[0]
        ),
    }
    for name, function in driver.items():
        monkeypatch.setattr(torch.cuda, name, function)
    second = stream_of(torch.device("cuda", 1))
    with slabs.Lane(second.device, torch.float32, second).on_stream():
        assert current == [1]
    assert (current, contexts) == ([0], {1})
    with torch.cuda.stream(second):
        pass
    assert contexts == {0, 1}
