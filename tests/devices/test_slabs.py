"""The copy protocol of CUDA streams, on a stream whose copies the test completes by hand."""

import contextlib
from collections import deque

import pytest
import torch
from single import start, stored

import steplog as sl
from steplog import devices
from steplog.devices import slabs


class Stream:
    """A copy to the host sees its source as of its place in the stream, and lands when told."""

    def __init__(self):
        self.copies = deque()
        self.capturing = False
        self.after_copy = []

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
    monkeypatch.setattr(slabs, "CAPACITY", 4)
    monkeypatch.setattr(slabs, "lane_of", lambda tensor: stream.lane)
    monkeypatch.setattr(slabs.Lane, "on_stream", lambda self: contextlib.nullcontext())
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *a, **k: stream.copy(*a, **k))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.capturing)
    yield stream
    devices.ship()
    stream.land()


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
    for first in range(0, 40, 4):
        values = put(*range(first, first + 4))
        memories.add(values[0]._slab.memory)
        devices.ship()
        assert results(values) == [None] * 4
        stream.land()
        assert results(values) == list(range(first, first + 4))
    assert len(memories) == 2


def test_a_slab_that_is_dropped_in_flight_is_not_used_again(stream):
    put(1, 2, 3, 4)
    values = put(5, 6, 7, 8, 9)
    stream.land(2)
    assert results(values) == [None] * 5
    devices.ship()
    stream.land()
    assert results(values) == [5, 6, 7, 8, 9]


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
        sl.log_dict(dict.fromkeys("abcdef", value), weight=value)
        with sl.group("val"):
            sl.log_summed("n", value)
        run.step()
        run.write({"written": value})
    assert not run.latest
    stream.land()
    points = stored(run)
    assert points["a"] == points["f"] == points["written"] == {1: 1, 2: 2, 3: 3}
    assert points["val/n"] == {0: 1, 1: 2, 2: 3}
