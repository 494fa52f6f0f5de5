"""SIGTERM and Ctrl-C. Each script finishes five steps, and is signalled during the sixth."""

import contextlib
import os
import signal
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from launch import ranks, script, stored, until

import steplog as sl

PRELUDE = """
import asyncio, ctypes, os, signal, sys, threading, time
import steplog as sl
from signal import SIGINT, SIGTERM
signal.signal(SIGINT, signal.default_int_handler)

def train(run, steps=5):
    for _ in range(steps):
        sl.log_averaged("loss", run.global_step + 1)
        run.step()

def send(number=SIGTERM):
    sl.log_averaged("loss", 99)
    os.kill(os.getpid(), number)
"""
FIVE = {"loss": {step: step for step in range(1, 6)}}


def play(folder, *parts):
    return script(PRELUDE + "\n".join(map(textwrap.dedent, parts)), cwd=folder, timeout=60)


def assert_interrupted(folder):
    assert stored(folder / "run") == FIVE
    assert sl.open_run(folder / "run").status == "interrupted"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("opening", ["with sl.Run('run') as run:", "if run := sl.Run('run'):"])
def test_with_no_handler_the_steps_are_kept_and_the_signal_kills(tmp_path, number, opening):
    done = play(tmp_path, f"{opening}\n train(run); send({number:d}); time.sleep(100)")
    assert done.returncode == -number, done.stderr
    assert_interrupted(tmp_path)
    assert any("99" in line.message for line in sl.open_run(tmp_path / "run").logs())


HANDLERS = {
    "exits": ("sys.exit(3)", 3),
    "exits at once": ("os._exit(3)", 3),
    "raises it again": ("signal.signal(SIGTERM, signal.SIG_DFL); signal.raise_signal(15)", -15),
    "checkpoints": ("os._exit(run.state_dict()['step'])", 5),
    "closes": ("run.close(); os._exit(3)", 3),
}
SET, OPEN = "signal.signal(SIGTERM, handler)", "run = sl.Run('run', loggers=[])"
ORDERS = {
    "before opening": [SET, OPEN, "train(run)"],
    "after opening": [OPEN, SET, "train(run)"],
    "while training": [OPEN, "train(run, 2)", SET, "run.flush(); run.flush(); train(run, 3)"],
}


@pytest.mark.parametrize(
    ("kind", "order"),
    [(kind, "after opening") for kind in HANDLERS]
    + [("exits at once", "before opening"), ("exits at once", "while training")],
)
def test_the_users_handler_runs_once_the_steps_are_saved(tmp_path, kind, order):
    body, code = HANDLERS[kind]
    done = play(tmp_path, f"def handler(*_): {body}", *ORDERS[order], "send(); time.sleep(100)")
    assert done.returncode == code, done.stderr
    assert_interrupted(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_handler_that_sets_a_flag_lets_training_go_on(tmp_path, number):
    source = f"""
    seen = []
    signal.signal({number:d}, lambda number, _: seen.append(number))
    with sl.Run("run") as run:
        train(run, 3)
        signal.raise_signal({number:d})
        train(run, 2)
    sys.exit(seen != [{number:d}])
    """
    assert play(tmp_path, source).returncode == 0
    assert_interrupted(tmp_path)


def test_sigterm_is_watched_again_when_a_handler_is_taken_away(tmp_path):
    away = "signal.signal(SIGTERM, signal.signal(SIGTERM, print)); run.flush(); run.flush()"
    done = play(tmp_path, OPEN, "train(run, 2)", away, "train(run, 3); send(); time.sleep(100)")
    assert done.returncode == -signal.SIGTERM
    assert_interrupted(tmp_path)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 3), (signal.SIGINT, -2)])
def test_signals_reach_an_asyncio_program(tmp_path, number, code):
    source = f"""
    async def main():
        asyncio.get_running_loop().add_signal_handler(SIGTERM, os._exit, 3)
        with sl.Run("run") as run:
            train(run); send({number:d})
            await asyncio.sleep(100)
    asyncio.run(main())
    """
    assert play(tmp_path, source).returncode == code
    assert_interrupted(tmp_path)


def test_a_run_of_another_thread_is_saved(tmp_path):
    source = """
    def main():
        train(sl.Run("run")); send(); time.sleep(100)
    threading.Thread(target=main).start()
    time.sleep(100)
    """
    assert play(tmp_path, source).returncode == -signal.SIGTERM
    assert_interrupted(tmp_path)


@pytest.mark.parametrize(("library", "code"), [("CDLL", -15), ("PyDLL", -9)])
def test_sigterm_ends_a_process_that_is_stuck_in_native_code(tmp_path, library, code):
    # `system` goes on waiting after a signal, and a PyDLL holds the GIL meanwhile.
    stuck = "kill -TERM $PPID; while kill -0 $PPID; do sleep 0.1; done"
    call = f"ctypes.{library}(None).system(b'exec >/dev/null 2>&1; {stuck}')"
    flush = "run.flush()" if library == "PyDLL" else ""
    assert play(tmp_path, OPEN, "train(run)", flush, call).returncode == code
    assert stored(tmp_path / "run") == FIVE
    if library == "CDLL":
        assert_interrupted(tmp_path)


def test_a_child_terminated_at_birth_dies_alone(tmp_path):
    source = """
    for _ in range(30):
        if (child := os.fork()) == 0:
            time.sleep(100)
        os.kill(child, SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -SIGTERM
    train(run)
    """
    done = play(tmp_path, OPEN, source)
    assert done.returncode == 0, done.stderr
    assert sl.open_run(tmp_path / "run").status == "finished"


def test_closing_leaves_no_handler_thread_or_watchdog(tmp_path):
    def caught():
        lines = Path("/proc/self/status").read_text().splitlines()
        return [line for line in lines if line.startswith(("SigCgt", "SigBlk", "SigIgn"))]

    def watchdogs():
        lines = (each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]))
        return [
            line for line in lines if "steplog-watchdog" in line and line[-1] == str(os.getpid())
        ]

    def main(rank):
        signal.signal(signal.SIGINT, print)
        before = caught(), psutil.Process().num_fds()
        with sl.Run(tmp_path, loggers=[]):
            assert until(watchdogs)
            assert caught() != before[0]
        assert (caught(), psutil.Process().num_fds()) == before
        assert signal.getsignal(signal.SIGINT) is print
        until(lambda: not watchdogs())

    ranks(1, main)


@pytest.mark.parametrize("victims", [(0, 1, 2), (1,)])
def test_sigterm_on_ranks_keeps_the_merged_steps(tmp_path, victims):
    def main(rank):
        import torch.distributed as dist

        with sl.Run(tmp_path / "run", loggers=[]) as run:
            for step in range(1, 6):
                sl.log_averaged("loss", step + rank - 1)
                run.step()
            dist.barrier()
            if rank in victims:
                os.kill(os.getpid(), signal.SIGTERM)
                until(lambda: False)

    codes = [each.exitcode for each in ranks(3, main, check=False, timeout=60)]
    assert codes == [-signal.SIGTERM if rank in victims else 0 for rank in range(3)]
    assert_interrupted(tmp_path)


def test_a_failure_stays_the_cause_when_torchrun_terminates_the_others(tmp_path):
    source = """
import torch.distributed as dist
dist.init_process_group("gloo")
with sl.Run("run") as run:
    train(run)
    dist.barrier()
    if sl.get_rank() == 1:
        raise ValueError("bad batch")
    time.sleep(100)
"""
    assert script(PRELUDE + source, nproc=2, cwd=tmp_path).returncode == 1
    reader = sl.open_run(tmp_path / "run")
    assert (reader.status, stored(tmp_path / "run")) == ("failed", FIVE)
    assert "ValueError: bad batch" in reader.logs(level="ERROR", rank=1)[0].message


@pytest.mark.parametrize("opening", ["with sl.Run('run') as run:", "if run := sl.Run('run'):"])
def test_an_uncaught_exception_fails_the_run_even_after_a_signal(tmp_path, opening):
    handler = "signal.signal(SIGTERM, lambda *_: None)"
    assert play(tmp_path, handler, f"{opening}\n train(run); send(); 1 / 0").returncode == 1
    reader = sl.open_run(tmp_path / "run")
    assert (reader.status, stored(tmp_path / "run")) == ("failed", FIVE)
    (trace,) = (line.message for line in reader.logs(level="ERROR"))
    assert trace.startswith("Traceback")
    assert trace.endswith("ZeroDivisionError: division by zero")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("way", ["SIGTERM", "SIGINT", "handler"])
def test_a_signal_at_a_random_moment_loses_no_finished_step(tmp_path, way, seed):
    source = f"""
    import mmap, random
    with open("finished", "w+b") as file:
        file.truncate(8)
        finished = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    if {way == "handler"}:
        signal.signal(SIGTERM, lambda *_: os._exit(3))
    number = {"SIGINT" if way == "SIGINT" else "SIGTERM"}
    with sl.Run("run", loggers=[]) as run:
        train(run, 1)
        delay = random.Random({seed}).uniform(0, 0.1)
        threading.Timer(delay, os.kill, (os.getpid(), number)).start()
        while True:
            train(run, 1)
            finished[0] = run.global_step
            sum(range(1000))
    """
    done = play(tmp_path, source)
    assert done.returncode == {"SIGTERM": -15, "SIGINT": -2, "handler": 3}[way], done.stderr
    finished = int.from_bytes((tmp_path / "finished").read_bytes(), sys.byteorder)
    points = stored(tmp_path / "run")["loss"]
    assert points == {step: step for step in range(1, max(finished, len(points)) + 1)}
    assert sl.open_run(tmp_path / "run").status == "interrupted"


def test_a_handler_gets_the_state_while_a_failing_close_waits_for_a_dead_rank(tmp_path):
    def main(rank):
        states = []
        run = sl.Run(tmp_path, loggers=[])
        for _ in range(5):
            sl.log_averaged("loss", 1.0)
            run.step()
        run.flush()
        if rank == 1:
            os._exit(0)
        signal.signal(signal.SIGALRM, lambda *_: states.append(run.state_dict()))
        with contextlib.suppress(ConnectionError), run:
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            raise ConnectionError("rank 1 is gone")
        return until(lambda: states)[0]["step"]

    assert ranks(2, main)[0].value == 5
    assert sl.open_run(tmp_path).status == "failed"
