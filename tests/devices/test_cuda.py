"""With CUDA, any wait for the device is an error. Most bodies also run on the CPU."""

import contextlib

import pytest
import torch
from single import python, start, stored
from torch._dynamo.utils import counters
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.fx.experimental.proxy_tensor import make_fx
from versions import needs

import steplog as sl


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@contextlib.contextmanager
def no_waits(device):
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy(device):
    if device == "cuda":
        torch.cuda._sleep(50_000_000)


def test_values_weights_and_dicts_arrive_without_a_wait(tmp_path, device):
    run = start(tmp_path, log_every=300)
    with no_waits(device):
        keep_busy(device)
        value = torch.zeros((), device=device)
        for _ in range(300):
            value += 1
            sl.log_averaged("weighted", value, weight=value.long())
            sl.log_dict({"a": value, "b": -value, "half": (value > 0).half()})
            run.step()
        run.write({"written": value})
    expected = {"weighted": 601 / 3, "a": 150.5, "b": -150.5, "half": 1, "written": 300}
    assert {name: at[300] for name, at in stored(run).items()} == pytest.approx(expected)


def test_a_value_is_copied_on_the_stream_that_made_it(tmp_path, device):
    module = torch.get_device_module(device)
    run = start(tmp_path)
    with no_waits(device):
        with module.stream(module.Stream()):
            value = torch.zeros((), device=device)
            keep_busy(device)
            sl.log_summed("side", value.add_(5))
            value.zero_()
        sl.log_summed("main", torch.ones((), device=device))
        run.step()
    assert stored(run) == {"side": {1: 5}, "main": {1: 1}}


@pytest.mark.parametrize("deterministic", [False, True])
def test_distributions_and_gathers_arrive_without_a_wait(device, deterministic, request):
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode(0))
    torch._C._set_deterministic_algorithms(deterministic)
    with no_waits(device), sl.group("val") as val:
        keep_busy(device)
        values = torch.arange(5.0, device=device)
        sl.log_distribution("spread", values * values / values)
        sl.log_gathered("all", values)
        values.zero_()
    spread = val.compute()["spread"]
    assert (sum(spread.counts), spread.sum, spread.nonfinite) == (4, 10, 1)
    assert val.compute()["all"] == [[0, 1, 2, 3, 4]]


def test_timed_gives_a_time_without_a_wait(device):
    with no_waits(device), sl.group("val") as val, sl.timed("block", device):
        keep_busy(device)
    # 50 million cycles take over 10 ms at any clock rate below 5 GHz; their launch does not.
    assert val.compute()["block"] > (10 if device == "cuda" else 0)


def test_reduce_overhead_never_gives_a_stale_value(tmp_path, device):
    def function(x):
        y = x * 2
        sl.log_summed("n", y.sum())
        return y + 1

    torch.compiler.reset()
    counters.clear()
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(function, fullgraph=True, **options)
    run = start(tmp_path)
    for step in range(1, 9):
        # Compiling and recording the graph wait for the device themselves.
        with no_waits(device if step > 4 else "cpu"):
            torch.compiler.cudagraph_mark_step_begin()
            compiled(torch.full((4,), float(step), device=device))
            run.step()
    assert stored(run) == {"n": {step: 8 * step for step in range(1, 9)}}
    assert counters["inductor"]["cudagraph_skips"] == 0


@needs("torch", "2.8")
def test_inductor_keeps_a_logging_call_out_of_cuda_graphs():
    unsafe = []

    def backend(graph, inputs):
        unsafe.append(
            get_first_incompatible_cudagraph_node(make_fx(graph, tracing_mode="fake")(*inputs))
        )
        return graph

    torch.compiler.reset()
    with sl.group("val"):
        torch.compile(lambda x: sl.log_summed("n", x.sum()), backend=backend)(torch.ones(2))
    assert [node.target for node in unsafe] == [torch.ops.steplog.call.default]


@pytest.mark.gpu
@pytest.mark.parametrize("work", ["log", "fit"])
def test_a_cuda_error_ends_in_a_stored_traceback_and_not_in_an_abort(tmp_path, work):
    script = f"""
        import torch
        import steplog as sl
        from steplog.runners import Trainer

        def loss(model, x):
            sl.log_distribution("spread", x)
            sl.log_gathered("all", x)
            sl.log_averaged("mean", x.mean())
            index = torch.full((1,), 99 if run.global_step == 5 else 0, device="cuda")
            return model(x)[index].sum()

        model = torch.nn.Linear(1, 1).cuda()
        with sl.Run("run", loggers=[], timeout=5) as run:
            if {work == "fit"}:
                trainer = Trainer(run, model, torch.optim.SGD(model.parameters(), 0.1), loss)
                trainer.fit(torch.ones(8, 1), steps=9, batch_size=4)
            for _ in range(9):
                loss(model, torch.ones(4, 1, device="cuda"))
                run.step()
            torch.cuda.synchronize()
    """
    assert "terminate called" not in python(script, tmp_path, code=1).stderr
    assert sl.open_run(tmp_path / "run").status == "failed"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_script_on_the_second_gpu_leaves_the_first_without_a_context(tmp_path):
    script = """
        import torch
        import steplog as sl

        with sl.Run("run", loggers=[]) as run:
            with sl.timed("block", "cuda:1"):
                sl.log_summed("n", torch.ones((), device="cuda:1"))
            run.step()
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    python(script, tmp_path)


@pytest.mark.gpu
def test_the_check_for_waits_can_fail():
    with no_waits("cuda"), pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones((), device="cuda").item()


@pytest.mark.gpu
def test_logging_in_a_manual_capture_raises_and_leaves_the_graph_whole(tmp_path):
    run = start(tmp_path)
    value = torch.zeros((), device="cuda")
    with sl.timed("before", "cuda"):
        value += 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value += 1
        with pytest.raises(TypeError, match="CUDA graph"):
            sl.log_summed("n", value)
        with pytest.raises(TypeError, match="CUDA graph"), sl.timed("inside", "cuda"):
            pass
        run.step()
        run.flush()  # The worker reads the timer's events during the capture.
    graph.replay()
    sl.log_summed("n", value)
    run.step()
    assert stored(run)["n"] == {2: 2}
