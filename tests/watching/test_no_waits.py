"""With CUDA, any wait for the device is an error. On the CPU, any read of a value is."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from versions import needs
from watched import ALL, Model, assert_equal, batch, by_hand, finish, loss_of, stored_layers

import steplog as sl


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = "item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"
        assert function.__name__ not in reads
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def no_waits(device):
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(NoReads())
        else:
            torch.cuda._sleep(50_000_000)
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@needs("torch", "2.7")
@pytest.mark.parametrize(
    ("device", "mode"), [("cpu", None), on_gpu(None), on_gpu("default"), on_gpu("reduce-overhead")]
)
def test_the_values_arrive_without_a_wait(tmp_path, device, mode):
    model, batches = Model(), [batch(step).to(device) for step in range(1, 7)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    called = model if mode is None else torch.compile(model, fullgraph=True, mode=mode)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(called, optimizer, stats=ALL):
        model.to(device)
        for step, tokens in enumerate(batches):
            is_compiling = mode is not None and step < 3
            with contextlib.nullcontext() if is_compiling else no_waits(device):
                loss_of(called, tokens).backward()
                finish(model, optimizer)
                run.step()
    assert_equal(stored_layers(tmp_path), by_hand(6)[0], 1e-3)


@pytest.mark.gpu
def test_a_fused_step_under_a_scaler_is_skipped_without_a_wait(tmp_path):
    model, tokens, scaler = Model().cuda(), batch(1).cuda(), torch.amp.GradScaler(init_scale=64.0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model, optimizer, scaler=scaler, stats=ALL):
        for factor in (1e30, 1.0):
            with no_waits("cuda"):
                with torch.autocast("cuda", torch.float16):
                    loss = loss_of(model, tokens) * factor
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                run.step()
    expected = by_hand(1)[0]["layers/grad_norm/head"][1]
    assert stored_layers(tmp_path)["layers/grad_norm/head"] == {2: pytest.approx(expected, 0.02)}
