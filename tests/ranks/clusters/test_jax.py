"""JAX in one process, and in two that are joined by `jax.distributed` on loopback."""

import re
import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from launch import script, stored
from markdown_files import ROOT

import steplog as sl

CPU = {"JAX_PLATFORMS": "cpu"}
START = """
    import os, sys, time
    import jax
    import steplog as sl

    rank, address = int(sys.argv[1]), sys.argv[2]
    jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would leave loopback.

    def initialize():
        jax.distributed.initialize(
            address, 2, rank, local_device_ids=[0], cluster_detection_method="deactivate",
            coordinator_bind_address=address, initialization_timeout=90,
        )
"""


def two_processes(source, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    source = textwrap.dedent(START) + textwrap.dedent(source)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda r: script(source, r, address, cwd=folder, env=CPU), (0, 1)))
    assert [each.returncode for each in results] == [0, 0], [each.stderr for each in results]
    return results


def test_the_example_agrees_with_scikit_learn(tmp_path):
    result = script(ROOT / "examples/jax_digits.py", env=CPU | {"STEPLOG_DIR": tmp_path})
    assert result.returncode == 0, result.stderr
    expected = float(re.search(r"scikit-learn's ([\d.]+)", result.stdout)[1])
    (folder,) = tmp_path.iterdir()
    assert stored(folder)["val/accuracy"][110] == pytest.approx(expected, abs=1e-4)
    assert expected > 0.85


def test_two_processes_merge_leave_no_keys_and_close_at_exit(tmp_path):
    source = """
        import contextlib, random

        initialize()
        assert (sl.get_rank(), sl.get_world_size()) == (rank, 2)
        client = jax._src.distributed.global_state.client
        most_keys = 0
        with sl.Run("run", loggers=[], timeout=60) as run:
            for step in range(1, 41):
                sl.log_averaged("loss", jax.numpy.float32(step + 4 * rank), weight=1 + 2 * rank)
                run.step()
                if step % 2 == rank:
                    assert run.compute()["loss"] == step + 3
                most_keys = max(most_keys, len(client.key_value_dir_get_bytes("steplog")))
            texts = [random.Random(seed).randbytes(2_500_000).hex() for seed in (0, 1)]
            with sl.group("val") as val:
                sl.log_gathered("text", texts[rank])  # Over a gRPC message's default 4 MiB.
                for index in sl.ShardSampler(range(5)):
                    sl.log_averaged("index", index)
            assert val.compute() == {"text": texts, "index": 2}
        assert 0 < most_keys < 20, most_keys
        if rank == 0:
            assert client.key_value_dir_get_bytes("steplog") == []
        client.wait_at_barrier("counted", 60_000)

        with contextlib.suppress(ZeroDivisionError), sl.Run("failing", loggers=[], timeout=60):
            1 / (1 - rank)

        run = sl.Run("left-open", loggers=[], timeout=60)
        sl.log_summed("n", jax.numpy.int32(rank + 1))
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
        reduced = jax.make_array_from_callback((), everywhere, lambda _: jax.numpy.int32(7))
        assert not reduced.is_fully_addressable
        with sl.replicated(None):
            sl.log_summed("reduced", reduced)
        run.step()
        assert "torch" not in sys.modules
    """
    first, second = two_processes(source, tmp_path)
    assert second.stderr == ""
    assert first.stderr == ""
    failing = sl.open_run(tmp_path / "failing")
    assert failing.status == "failed"
    assert "ZeroDivisionError" in failing.logs(level="ERROR", rank=1)[0].message
    losses = {step: step + 3 for step in range(1, 41)}
    assert stored(tmp_path / "run") == {"loss": losses, "val/index": {40: 2}}
    assert stored(tmp_path / "left-open") == {"n": {1: 3}, "reduced": {1: 7}}
    assert sl.open_run(tmp_path / "left-open").status == "finished"


@pytest.mark.parametrize("preemption_service", [True, False])
def test_a_run_may_open_before_the_service_and_outlive_it(tmp_path, preemption_service):
    source = f"""
        os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="2", SLURM_STEP_ID="0")
        jax.config.update("jax_enable_preemption_service", {preemption_service})
        time.sleep(rank)  # Rank 0's worker gets many turns beside a client that is connecting.
        with sl.Run("run", loggers=[], timeout=60) as run:
            sl.log_summed("n", rank + 1)
            run.step()
            initialize()
            run.flush()
            jax.distributed.shutdown()
            sl.log_summed("n", rank + 1)
            run.step()
    """
    for result in two_processes(source, tmp_path):
        assert result.stderr.count("jax.distributed") == 1, result.stderr
    assert stored(tmp_path / "run") == {"n": {1: 3, 2: 1}}
