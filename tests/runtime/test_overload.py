import _thread
import threading

import numpy as np
import pytest
import torch
from single import start, stored

import steplog as sl
from steplog.meters import Kind
from steplog.recording.blocks import ValueBlock
from steplog.runtime.worker.thread import worker


@pytest.fixture
def stuck_worker():
    """Holds the worker, as a hung network would, until the event is set."""

    class Obstacle:
        urgent = False
        done, reached = threading.Event(), threading.Event()

        def tick(self):
            self.reached.set()
            self.done.wait()
            return 0

    worker.add(Obstacle())
    Obstacle.reached.wait()
    yield Obstacle.done
    Obstacle.done.set()


def test_steps_are_coalesced_in_bounded_memory_while_the_worker_is_stuck(
    tmp_path, stuck_worker, caplog
):
    run = start(tmp_path, {"max_entries": 500})
    session, sizes = run._session, []
    for step in range(1, 20_001):
        sl.log_averaged("loss", 1e6 if step == 777 else 1.0)
        sl.log_summed("steps", 1)
        sl.log_summed("tokens", 67_128_463, reset=False)
        run.step()
        sizes.append(50 * len(session.stream.entries) + session.engine._reducer.size)
    assert max(sizes[10_000:]) <= 1.1 * max(sizes[:1000])
    stuck_worker.set()

    points = stored(run)
    ends = list(points["steps"])
    assert ends[-1] == 20_000
    assert len(ends) < 1000
    assert list(points["steps"].values()) == np.diff([0, *ends]).tolist()
    assert points["tokens"] == {end: end * 67_128_463 for end in ends}
    assert sl.open_run(tmp_path).series("loss").high.max() == 1e6
    assert caplog.text.count("coalesced") == 1


def test_a_hook_on_autograds_own_thread_logs_into_the_main_threads_group(tmp_path):
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda gradient: sl.log_summed("gradient", gradient.sum()))
    done = threading.Event()

    def backward():  # Like autograd's threads for CUDA, this one is unknown to `threading`.
        try:
            (x * 3).sum().backward()
        finally:
            done.set()

    run = start(tmp_path)
    with sl.group("probe"):
        _thread.start_new_thread(backward, ())
        done.wait()
    assert stored(run) == {"probe/gradient": {0: 6}}


def test_a_block_counts_toward_the_bound_with_all_its_values(tmp_path, stuck_worker, caplog):
    run = start(tmp_path, {"max_entries": 5000})
    block, waiting = ValueBlock(map(str, range(1000)), Kind.SUM), []
    for _ in range(200):
        block.log(torch.ones(1000))
        run.step()
        waiting.append(len(run._session.stream.entries) // 6)
    assert max(waiting[10:]) <= 5
    stuck_worker.set()
    assert sum(stored(run)["999"].values()) == 200
    assert caplog.text.count("coalesced") == 1
