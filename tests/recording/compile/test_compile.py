"""Logging inside torch.compile. Inductor builds C++ here, so few tests use it."""

import launch
import pytest
import torch
from single import Total, start, stored
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from versions import has_version, needs

import steplog as sl

TRACES_LAMBDAS = has_version("torch", "2.7")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tripled():
    return Total(3)


def forward(x, w):
    hidden = (x @ w).tanh()
    sl.log_averaged("mean", hidden.mean(), weight=x.shape[0], round=4)
    sl.log_averaged("weighted", hidden[0, 0], weight=(x > 0).sum())
    sl.log_averaged("constant", 0.5)
    sl.log_averaged("lazy", (lambda: hidden.std()) if TRACES_LAMBDAS else hidden.std())
    sl.log_averaged_exponent("exp", hidden.mean())
    sl.log_std("std", hidden.mean())
    sl.log_summed("rows", x.shape[0], reset=False)
    sl.log_summed("positive", (x > 0).sum())
    sl.log_max("max", hidden.max())
    sl.log_min("min", hidden.min())
    sl.log_last("last", hidden.sum())
    sl.log_last("last", x[0, 0])  # ready sooner, which must not make it count as older
    sl.log_sharded_norm("norm", hidden.norm())
    sl.log_dict({"a": hidden[0, 1], "b": hidden[1, 0]}, weight=2)
    sl.log_distribution("spread", x)
    sl.log_gathered("gathered", {"first": x[0]})
    sl.log_meter("own", Total, value=hidden.sum())
    sl.log_meter("scaled", tripled, value=hidden.sum())
    return (hidden * 2).exp().sum()


def train(function, folder):
    torch.manual_seed(0)
    w = torch.randn(4, 4, requires_grad=True)
    run = start(folder, log_every=3)
    for step in range(7):
        function(torch.randn(8, 4), w).backward()
        run.step()
        if step % 3 == 0:
            with sl.group("val"):
                function(torch.randn(8, 4), w)
    computed = run.compute()
    return (list(computed), computed["gathered"]), stored(run), w.grad


def test_inductor_makes_one_graph_for_all_steps_windows_groups_and_runs(tmp_path):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(forward, backend=counter, fullgraph=True)
    gathered, expected, gradient = train(forward, tmp_path / "eager")
    assert list(expected["rows"].values()) == [24, 48, 56]
    assert list(expected["lazy"]) == ([3, 6] if TRACES_LAMBDAS else [3, 6, 7])
    for folder in ("first", "second"):
        got_gathered, got, got_gradient = train(compiled, tmp_path / folder)
        assert got_gathered == gathered
        assert got.keys() == expected.keys()
        for name, series in expected.items():
            same = series if name.endswith("spread") else pytest.approx(series, abs=2e-4)
            assert got[name] == same, name
        torch.testing.assert_close(got_gradient, gradient, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


def test_a_graph_that_was_compiled_before_the_run_opened_logs_into_it(tmp_path):
    compiled = torch.compile(
        lambda x: sl.log_summed("n", x.sum()) or x + 1, backend="aot_eager", fullgraph=True
    )
    compiled(torch.ones(3))
    run = start(tmp_path)
    compiled(torch.ones(3))
    run.step()
    assert stored(run) == {"n": {1: 3}}


def test_lambdas_of_the_compiled_function_are_traced_or_break_the_graph(tmp_path):
    def function(x):
        sl.log_meter("scaled", lambda: Total(3), value=x.sum())
        sl.log_summed("lazy", lambda: x.sum())
        return x + 1

    run = start(tmp_path)
    torch.compile(function, backend="eager", fullgraph=has_version("torch", "2.13"))(torch.ones(2))
    run.step()
    assert stored(run) == {"scaled": {1: 6}, "lazy": {1: 2}}


def test_changing_sizes_and_floats_do_not_compile_again(tmp_path):
    def function(x, lr):
        sl.log_averaged("mean", x.mean(), weight=x.shape[0])
        sl.log_summed("rows", x.shape[0])
        sl.log_last("lr", lr)
        return x * 2

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    run = start(tmp_path, log_every=4)
    for rows in (2, 3, 4, 5):
        compiled(torch.full((rows,), float(rows)), rows / 10)
        run.step()
    assert stored(run) == {"mean": {4: 54 / 14}, "rows": {4: 14}, "lr": {4: 0.5}}
    if has_version("torch", "2.7"):  # Before, each new float is a new graph.
        assert counter.frame_count == (1 if has_version("torch", "2.8") else 2)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("compiled_part", ["around", "inside"])
def test_a_checkpointed_block_counts_once(tmp_path, reentrant, compiled_part):
    if (reentrant, compiled_part) == (False, "inside") and not has_version("torch", "2.5"):
        pytest.skip("torch 2.4 cannot do this, with or without logging")

    def block(x):
        y = x.sin()
        sl.log_summed("n", y.new_ones(()))
        sl.log_summed("y", y.sum())
        return y.cos()

    options = {"backend": "aot_eager", "fullgraph": True}
    inner = torch.compile(block, **options) if compiled_part == "inside" else block

    def model(x):
        return checkpoint(inner, x, use_reentrant=reentrant).sum()

    outer = torch.compile(model, **options) if compiled_part == "around" else model
    run = start(tmp_path)
    x = torch.ones(3, requires_grad=True)
    outer(x).backward()
    run.step()
    assert stored(run) == {"n": {1: 1}, "y": {1: pytest.approx(x.sin().sum().item())}}


def test_a_custom_backward_counts_beside_a_checkpointed_call_of_the_same_name(tmp_path):
    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            sl.log_summed("n", gradient.sum())
            return gradient * 2

    def block(x):
        sl.log_summed("n", x.sum())
        return x.sin()

    def model(x):
        return Logged.apply(checkpoint(block, x, use_reentrant=False)).sum()

    run = start(tmp_path)
    torch.compile(model, backend="aot_eager")(torch.full((3,), 10.0, requires_grad=True)).backward()
    run.step()
    assert stored(run) == {"n": {1: 30 + 3}}


def test_a_gradient_hook_in_a_graph_counts(tmp_path):
    def model(x):
        x.register_hook(lambda gradient: sl.log_summed("gradient", gradient.sum()))
        return (x * 3).sum()

    run = start(tmp_path)
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        compiled(torch.ones(2, requires_grad=True)).backward()
        run.step()
    assert stored(run) == {"gradient": {1: 6, 2: 6}}


def test_a_graph_logs_in_inference_mode_too(tmp_path):
    compiled = torch.compile(
        lambda x: sl.log_summed("n", x.sum()) or x + 1, backend="aot_eager", fullgraph=True
    )
    run = start(tmp_path)
    for mode in (True, False):
        with torch.inference_mode(mode):
            compiled(torch.ones(3))
    run.step()
    assert stored(run) == {"n": {1: 6}}


def test_a_whole_training_step_may_be_compiled_with_graph_breaks(tmp_path):
    run = start(tmp_path)

    def step(x):
        sl.log_event_start("time")
        sl.log_summed("n", (x * 2).sum())
        sl.log_event_end("time")
        run.step()

    def in_blocks(x):
        with sl.group("val"), sl.timed("block"):
            for index in range(12):
                sl.log_summed(f"n{index}", (x * index).sum())

    counter = CompileCounterWithBackend("eager")
    step, in_blocks = (torch.compile(function, backend=counter) for function in (step, in_blocks))
    counts = []
    for _ in range(4):
        step(torch.ones(3))
        in_blocks(torch.ones(3))
        counts.append(counter.frame_count)
    points = stored(run)
    assert points["n"] == dict.fromkeys((1, 2, 3, 4), 6)
    assert points["val/n11"] == dict.fromkeys((1, 2, 3, 4), 33)
    assert list(points["time"]) == list(points["val/block"]) == [1, 2, 3, 4]
    assert counts == [counts[0]] * 4
    assert counts[0] <= 2


def test_a_runs_methods_may_be_called_right_after_tensor_work(tmp_path):
    run = start(tmp_path)

    @torch.compile(backend="eager")
    def step(x):
        sl.log_summed("n", x.sum())
        run.step()
        run.write({"twice": (x * 2).sum()})
        return x + 1

    step(step(torch.ones(3)))
    assert stored(run) == {"n": {1: 3, 2: 6}, "twice": {1: 6, 2: 12}}


@needs("torch", "2.7")
def test_a_timer_in_a_full_graph_is_refused_with_the_cure(tmp_path):
    def function(x):
        with sl.timed("block"):
            return x * 2

    with start(tmp_path), pytest.raises(Exception, match=r"outside.the.compiled.function"):
        torch.compile(function, backend="eager", fullgraph=True)(torch.ones(3))


def test_replicated_blocks_and_dtensors_count_once_in_a_graph(tmp_path):
    def job(rank):
        from torch.distributed._tensor import DTensor, Replicate, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        world = torch.distributed.group.WORLD

        @torch.compile(backend="aot_eager", fullgraph=has_version("torch", "2.7"))
        def in_block(x):
            with sl.replicated(world):
                sl.log_summed("once", x.sum())

        @torch.compile(backend="aot_eager", fullgraph=True)
        def function(x, shared):
            sl.log_summed("each", x.sum())
            sl.log_summed("dtensor", shared)

        with sl.Run(tmp_path, loggers=[]) as run:
            in_block(torch.ones(5))
            function(torch.ones(5), DTensor.from_local(torch.tensor(7.0), mesh, [Replicate()]))
            run.step()
            return run.compute()

    assert launch.ranks(2, job)[0].value == {"once": 5, "each": 10, "dtensor": 7}
