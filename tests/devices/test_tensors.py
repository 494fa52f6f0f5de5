"""Tensors on the CPU: what is read, what is kept, and autograd."""

import contextlib
import gc
import math
import weakref

import numpy as np
import pytest
import torch
from single import Total, start, stored
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import steplog as sl
from steplog.devices import slabs

READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
READS |= {"__repr__", "__format__", "cpu", "nonzero", "bincount", "unique", "equal"}
WEIGHTED = [sl.log_averaged, sl.log_averaged_exponent, sl.log_std]
PLAIN = [sl.log_summed, sl.log_max, sl.log_min, sl.log_last, sl.log_sharded_norm, sl.log_rate]
PLAIN += [sl.log_distribution, sl.log_gathered]


class Reads(TorchFunctionMode):
    """Notes the calls of this thread that would wait for a device."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in READS:
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def run(tmp_path):
    slabs._lanes.clear()  # so that each test makes the first call ever
    return start(tmp_path)


def log_everything(value, weight):
    for log in WEIGHTED:
        log(log.__name__, value, weight=weight)
    for log in PLAIN:
        log(log.__name__, value)
    sl.log_averaged("lazy", lambda: value, weight=lambda: weight)
    sl.log_dict({"a": value, "b": value, "c": 3.0}, weight=weight)
    sl.log_meter("own", Total, value=value)


def check_everything(result):
    same = ["log_averaged", "log_summed", "log_max", "log_min", "log_last", "log_sharded_norm"]
    for name in [*same, "lazy", "a", "b", "c", "own"]:
        assert result[name] == 3, name
    assert result["log_gathered"] == [3]
    assert result["log_distribution"].sum == 3
    assert result["log_averaged_exponent"] == pytest.approx(math.exp(3))


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.tolist, np.asarray, bool, float, int, repr]
)
def test_the_check_for_reads_can_fail(run, read):
    with Reads() as reads:
        sl.log_summed("n", lambda: (read(torch.ones(())), 1)[1])
    assert reads.seen


def test_the_training_thread_reads_no_value_and_later_changes_do_not_count(run):
    value, weight = torch.tensor(3.0), torch.tensor([2])
    with Reads() as reads:
        log_everything(value, weight)
        with sl.group("val") as val:
            log_everything(value, weight)
        run.write({"written": value})
        value.fill_(7)
        weight.zero_()
        run.step()
    assert reads.seen == []
    check_everything(val.compute())
    check_everything(run.compute())
    assert stored(run)["written"] == {0: 3}


def test_no_autograd_graph_is_kept(run):
    leaf = torch.ones(3, requires_grad=True)
    alive = weakref.ref(leaf)
    log_everything(leaf.sum(), leaf.mean())
    del leaf
    assert alive() is None
    run.step()
    check_everything(run.compute())


def test_live_tensors_and_pending_values_stay_flat(run):
    def live_after(steps):
        for step in range(steps):
            sl.log_dict(dict.fromkeys("abcdefgh", torch.ones(())), weight=torch.ones(()))
            run.step()
            if step % 250 == 249:
                run.flush()
        gc.collect()
        kinds = (torch.Tensor, slabs._Slab, slabs._Place)
        return sum(type(each) in kinds for each in gc.get_objects())

    # 250 steps can hold six slabs at once. Without reuse, 2,000 steps would add 35.
    before = live_after(250)
    assert live_after(2000) - before < 8 * slabs.CAPACITY


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_a_mode_changes_nothing_even_for_the_first_call(run, mode):
    for context in (mode, contextlib.nullcontext, mode):
        with sl.group("g") as group, context():
            value, fine = (torch.tensor(x, device="cpu") for x in (3.0, 1 + 2**-20))
            log_everything(value, value)
            sl.log_dict({"fine": fine, "half": value.half(), "again": fine})
        check_everything(group.compute())
        assert group.compute()["fine"] == 1 + 2**-20


def test_forward_mode_tangents_are_left_behind(run):
    with forward_ad.dual_level():
        log_everything(forward_ad.make_dual(torch.tensor(3.0), torch.tensor(5.0)), 1)
    run.step()
    check_everything(run.compute())


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False, None])
def test_a_checkpointed_block_counts_once_and_so_does_its_hook(run, outer, inner):
    calls = []

    def block(x):
        calls.append(1)
        sl.log_event_start("event")
        with sl.timed("timed"):
            y = x.exp()
        sl.log_event_end("event")
        sl.log_summed("tensor", y.sum())
        sl.log_summed("lazy", lambda: (y * y).sum())
        sl.log_averaged("float", float(len(calls)))
        with torch.no_grad():
            sl.log_summed("no_grad", 1)
        if y.requires_grad:
            y.register_hook(lambda gradient: sl.log_summed("hook", gradient.sum()))
        return y * y

    def nested(x):
        return block(x) if inner is None else checkpoint(block, x * 1, use_reentrant=inner)

    x = torch.zeros(3, requires_grad=True)
    loss = checkpoint(nested, x, use_reentrant=outer).sum()
    run.step()
    loss.backward()
    run.step()
    points = stored(run)
    assert len(calls) > 1
    assert x.grad.tolist() == [2, 2, 2]
    assert list(points.pop("event")) == list(points.pop("timed")) == [1]
    once = {"tensor": {1: 3}, "lazy": {1: 3}, "float": {1: 1}, "no_grad": {1: 1}}
    assert points == {**once, "hook": {2: 6}}


def test_a_hook_counts_with_create_graph(run):
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda gradient: sl.log_summed("hook", gradient.sum()))
    (gradient,) = torch.autograd.grad((x**3).sum(), x, create_graph=True)
    gradient.sum().backward()
    run.step()
    assert stored(run) == {"hook": {1: 3 * 3 + 3 * 6}}


def faked(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


def exported(function, x):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
    torch.export.export(module(), (x,), strict=False)


@pytest.mark.filterwarnings("ignore:.*jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        faked,
        exported,
        lambda f, x: f(FakeTensorMode().from_tensor(x)),
        lambda f, x: make_fx(lambda x: f(x))(x),
        lambda f, x: torch.jit.trace(f, x),
        lambda f, x: torch.vmap(f)(x),
        lambda f, x: torch.func.grad(f)(x),
    ],
)
def test_tracing_is_refused_with_the_cure_and_spoils_nothing(run, trace):
    real = torch.tensor(9.0)
    for log in (
        lambda x: sl.log_summed("log_summed", x.sum()),
        lambda x: sl.log_dict({"a": real, "b": x.sum()}),
        lambda x: sl.log_distribution("log_distribution", x),
    ):
        with pytest.raises(TypeError, match="log it outside"):
            trace(lambda x, log=log: log(x) or x.sum(), torch.ones(2))
    log_everything(torch.tensor(3.0), 1)
    run.step()
    check_everything(run.compute())
