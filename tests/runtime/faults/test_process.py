"""What a run needs of its process: a worker that wakes, no leftovers, and no Unix-only call."""

import os
import signal
import sys
import threading
import time

import pytest
from launch import ranks, script, stored, until

import steplog as sl


def test_the_worker_wakes_after_a_signal_has_cut_its_sleep_short(tmp_path):
    def main(_):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        with sl.Run(tmp_path, loggers=[], health=False) as run:
            for step in range(1, 4):
                run.flush()
                time.sleep(0.1)
                for thread in set(threading.enumerate()) - {threading.main_thread()}:
                    signal.pthread_kill(thread.ident, signal.SIGUSR1)
                sum(range(10_000_000))  # The sleep's deadline passes while this holds the GIL.
                sl.log_summed("n", 1)
                run.step()
                until(lambda: step in stored(tmp_path).get("n", ()), timeout=20)  # noqa: B023

    ranks(1, main, init=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 15); time.sleep(60)"])
def test_runs_leave_no_process_to_an_init_that_does_not_reap(tmp_path, ending):
    job = f"""import os, time, steplog as sl
for number in range(3): sl.Run(str(number), loggers=[]).close()
sl.Run("open", loggers=[]); {ending}"""
    init = f"""
    import ctypes, psutil, subprocess, sys
    assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER
    print(subprocess.run([sys.executable, "-c", {job!r}]).returncode, psutil.Process().children())
    """
    assert script(init, cwd=tmp_path).stdout == f"{0 if ending == 'pass' else -15} []\n"


def test_a_run_works_without_the_calls_that_windows_lacks(tmp_path):
    source = """
    import os, signal, torch
    import concurrent.futures.thread, logging, random  # These look for the calls as they load.
    del os.register_at_fork, os.fork, os.posix_spawn, signal.pthread_sigmask
    import steplog as sl
    os.name, name = "other", os.name
    sl.configure_logging()
    with sl.Run("run") as run:
        sl.log_averaged("loss", torch.tensor(2.0))
        run.step()
    os.name = name
    """
    done = script(source, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert stored(tmp_path / "run") == {"loss": {1: 2.0}}


@pytest.mark.parametrize(
    "module",
    ["torch", "torch.distributed", "jax", "multiprocessing", "PIL.Image", "omegaconf", "decimal"],
)
def test_a_module_that_another_thread_is_importing_stops_nothing(tmp_path, module):
    source = f"""
    import fractions, statistics  # They would wait for a real import of decimal.
    import importlib.machinery, sys, types, numpy as np, steplog as sl
    half = sys.modules[{module!r}] = types.ModuleType({module!r})
    half.__spec__ = importlib.machinery.ModuleSpec({module!r}, None)
    half.__spec__._initializing = True
    sl.configure_logging()
    with sl.Run("run", config={{"object": object()}}, loggers=[]) as run:
        sl.log_averaged("loss", lambda: fractions.Fraction(1, 2))
        sl.log_distribution("spread", np.ones(3))
        sl.Image(np.zeros((2, 2)))
        with sl.timed("time"), sl.replicated([0]), sl.group("val"):
            sl.log_gathered("items", [np.ones(2)])
        run.step()
        print(run.compute()["loss"])
    del sys.modules[{module!r}]
    """
    done = script(source, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("0.5\n", "")


def test_runs_of_one_process_group_share_one_connection(tmp_path):
    def main(rank):
        import psutil

        seen = set()
        for number in range(4):
            with sl.Run(tmp_path / str(number), loggers=[], health=False) as run:
                sl.log_summed("n", 1)
                run.step()
                assert run.compute() == {"n": 3}
                connections = psutil.Process().net_connections("tcp")
                port = int(os.environ["MASTER_PORT"])
                seen |= {c.laddr.port for c in connections if c.raddr and c.raddr.port == port}
        return len(seen)

    assert [each.value for each in ranks(3, main)] == [2, 2, 2]  # torch's own, and steplog's
