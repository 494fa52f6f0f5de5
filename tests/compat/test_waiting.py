"""The caller reads no tensor, and what has not arrived holds up no call."""

import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from compat.stored_points import points
from devices.test_tensors import Reads

from steplog.compat import SummaryWriter, wandb
from steplog.compat.deferred import Unmade
from steplog.compat.running import QuietRun
from steplog.devices import Pending


def log_tensors(writer, value):
    picture, large = value.expand(3, 4, 5), value.expand(2**18 + 1)
    writer.add_scalar("scalar", value, value.long())
    writer.add_scalars("several", {"a": value}, 1)
    writer.add_histogram("small", picture, 1)
    writer.add_histogram("large", large, 1)
    writer.add_image("image", picture, 1)
    writer.add_images("images", picture[None], 1)
    writer.add_video("video", picture[None, None], 1)
    writer.add_audio("audio", value.expand(9), 1)
    table = wandb.Table(["x", "y"], [[value, wandb.Image(picture)]])
    wandb.log({"scalar": value, "nested": {"list": [value]}, "array": picture, "table": table})
    wandb.log({"image": wandb.Image(picture), "small": wandb.Histogram(picture)})
    wandb.log({"video": wandb.Video(picture[None]), "audio": wandb.Audio(value.expand(9), 10)})
    wandb.summary["best"] = value


def check_tensors(run):
    written, logged = points("r"), points(run.dir)
    assert (len(written), len(logged)) == (8, 9)
    assert (written["scalar"], written["large"][1].sum) == ({1: 1}, 2**18 + 1)
    assert (logged["scalar"], logged["nested.list"]) == ({0: 1}, {0: "[1.0]"})
    for each in (written, logged):
        assert (each["small"][1].sum, each["image"][1].to_numpy().min()) == (60, 255)


def test_the_caller_reads_no_tensor_and_later_changes_do_not_count():
    value = torch.ones((), requires_grad=True)
    with wandb.init() as run, SummaryWriter("r") as writer, Reads() as reads:
        log_tensors(writer, value)
        value.detach().zero_()
    assert reads.seen == []
    check_tensors(run)


@pytest.mark.gpu
def test_no_call_waits_for_a_gpu():
    value = torch.ones((), device="cuda")
    with wandb.init() as run, SummaryWriter("r") as writer:
        torch.cuda.set_sync_debug_mode("error")
        try:
            log_tensors(writer, value)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    check_tensors(run)


def test_jax_arrays_are_taken_too():
    with wandb.init() as run:
        run.log({"loss": jnp.float32(2), "image": wandb.Image(jnp.ones((2, 5), jnp.bfloat16))})
        assert run.summary["loss"] == 2
    assert points(run.dir)["image"][0].to_numpy().tolist() == [[255] * 5] * 2


class Slow(Pending):
    def __init__(self):
        self.arrived = threading.Event()

    def ready(self):
        return self.arrived.is_set()

    def result(self):
        return 1.0


def test_points_keep_their_order_behind_one_that_has_not_arrived():
    run, slow = QuietRun("r"), Slow()
    for step, value in [(0, 5.0), (1, slow), (1, 2.0), (2, slow)]:
        run.put([("loss", value)], step, 0.0, averaged=False)
    slow.arrived.set()
    run.end(None)
    assert points("r") == {"loss": {0: 5, 1: 2, 2: 1}}


def test_after_a_crash_only_the_value_that_never_arrived_is_lost(caplog):
    run = QuietRun("r")
    run.put([("stuck", Slow())], 0, 0.0, averaged=False)
    run.put([("loss", 1.0)], 0, 0.0, averaged=False)
    run.end(RuntimeError("CUDA error"))
    assert points("r") == {"loss": {0: 1}}
    assert "its device has not delivered it" in caplog.text


def test_a_caller_that_outruns_the_worker_waits_so_that_memory_is_bounded():
    run, made, most = QuietRun("r"), [], 0
    for step in range(8):
        large = Unmade(lambda: made.append(1) or np.float64(1), [], 2**27 + 1)
        run.put([("large", large)], step, 0.0, averaged=False)
        most = max(most, step + 1 - len(made))
    run.end(None)
    assert most <= 3
    assert len(points("r")["large"]) == 8


def test_a_compiled_function_may_log():
    @torch.compile(backend="eager")
    def double(value):
        wandb.log({"loss": value + 1, "spread": wandb.Histogram(value)})
        writer.add_scalar("loss", value + 1, value)
        return value * 2

    with wandb.init() as run, SummaryWriter("r") as writer:
        assert [double(torch.tensor(step)) for step in range(3)] == [0, 2, 4]
    assert points(run.dir)["loss"] == points("r")["loss"] == {0: 1, 1: 2, 2: 3}
