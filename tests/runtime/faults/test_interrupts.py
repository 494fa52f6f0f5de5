"""Ctrl-C, or a signal handler that waits for the run, at every line of the training thread's path.

A trace function stands in for the signal, and strikes at the n-th line of steplog's code. It passes
over what no code can guard: the way out of a `with` block that holds a lock, a `try` line, and
finalizers, in which Python drops any exception.
"""

import itertools
import linecache
import logging
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from single import Total, start, stored

import steplog as sl

PACKAGE = str(Path(sl.__file__).parent)


def strike(number, action, function):
    """Call `function`, with `action` at steplog's line `number`. Say whether it got that far."""
    lines, struck, entered = itertools.count(), [], set()

    def trace(frame, event, _):
        finalizer = frame.f_code.co_name == "__del__" or frame.f_back.f_globals is vars(weakref)
        if finalizer or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and text.startswith("with "):
            entered.symmetric_difference_update({(frame, frame.f_lineno)})
            if (frame, frame.f_lineno) not in entered:
                return trace
        if event == "line" and text != "try:" and next(lines) == number:
            struck.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            action()
        return trace

    def call():
        # A strike inside an `except` block can leave its exception as the one being handled. A
        # generator has its own, so that later tests do not find it in `sys.exc_info()`.
        sys.settrace(trace)
        try:
            function()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        yield struck

    return next(call())


def ctrl_c():
    raise KeyboardInterrupt


def grouped(run, name):
    with sl.group("val"):
        sl.log_summed(name, 1)


def replicated(run, name):
    with sl.replicated(None):
        sl.log_averaged(name, 1.0)


CALLS = {
    "a new name": lambda run, name: sl.log_averaged(name, 1.0),
    "a dict": lambda run, name: sl.log_dict({name: torch.ones(()), f"{name}'": torch.ones(())}),
    "a distribution": lambda run, name: sl.log_distribution(name, torch.ones(3)),
    "a meter": lambda run, name: sl.log_meter("total", Total, value=0),
    "a group": grouped,
    "replicated": replicated,
    "a write": lambda run, name: run.write({name: 1.0}),
    "text": lambda run, name: sl.log(name),
    "a step": lambda run, name: run.step(),
    "a checkpoint": lambda run, name: run.state_dict(),
    "a rewind": lambda run, name: run.rewind(run.global_step),
}


@pytest.mark.parametrize("call", CALLS)
def test_after_ctrl_c_at_any_line_later_values_keep_their_names_and_steps(tmp_path, call):
    run = start(tmp_path, health=False, timeout=10)
    expected = {"total": {}}
    for number in itertools.count():
        first = run.global_step + 1
        sl.log_meter("total", Total, value=1)
        struck = strike(number, ctrl_c, lambda: CALLS[call](run, f"struck {number}"))  # noqa: B023
        sl.log_meter("total", Total, value=2)
        sl.log_summed(f"next {number}", number)
        run.step()
        step = run.global_step
        assert run.state_dict()["step"] == step, struck
        expected[f"next {number}"] = {step: number}
        if call == "a rewind":  # which may have taken the first value back
            assert run.compute()["total"] in (2, 3), struck
        else:
            expected["total"] |= {first: 3} if step == first else {first: 1, step: 2}
        if not struck:
            break
    assert number > 5
    if call == "a rewind":
        del expected["total"]
    points = stored(run)
    assert {name: points.get(name) for name in expected} == expected
    assert sl.open_run(tmp_path).status == "finished"


@pytest.mark.parametrize("call", [call for call in CALLS if call != "a rewind"])
def test_a_handler_gets_its_checkpoint_whichever_line_it_has_interrupted(tmp_path, call):
    run = start(tmp_path, health=False, timeout=10)
    sl.log_summed("n", 1, reset=False)
    run.step()
    states = []

    def handler():
        states.append((run.global_step, run.state_dict()["step"]))

    for number in itertools.count():
        if not strike(number, handler, lambda: CALLS[call](run, f"struck {number}")):  # noqa: B023
            break
    assert len(states) > 5
    assert all(asked == answered for asked, answered in states)


def test_a_handler_gets_its_checkpoint_while_the_console_is_locked(tmp_path):
    console = logging.StreamHandler()
    logging.getLogger("steplog").addHandler(console)
    run = start(tmp_path, timeout=10)
    try:
        with console.lock:  # as in a logging call that the signal has interrupted
            sl.log_averaged("loss", float("nan"))  # The worker has something to say.
            run.step()
            run.flush()
            sl.log_averaged("loss", 1.0)
            run.step()
            assert run.state_dict()["step"] == 2
    finally:
        logging.getLogger("steplog").removeHandler(console)
    run.close()
    assert '"loss"' in sl.open_run(tmp_path).logs("WARNING")[0].message


@pytest.mark.parametrize("phase", ["opening", "closing"])
def test_ctrl_c_at_any_line_of_opening_or_closing_leaves_no_run_running(tmp_path, phase):
    before = set(threading.enumerate())
    for number in itertools.count(0, 3):
        folder = tmp_path / str(number)
        if phase == "opening":
            struck = strike(number, ctrl_c, lambda: start(folder, health=False))  # noqa: B023
            run = start(folder, health=False)
        else:
            run = start(folder, health=False)
        sl.log_averaged("loss", 2.0)
        run.step()
        if phase == "closing":
            struck = strike(number, ctrl_c, run.close)
        assert stored(run) == {"loss": {1: 2.0}}, struck
        assert sl.open_run(folder).status in ("finished", "interrupted"), struck
        if not struck:
            break
    assert number > 50
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_steps_from_several_threads_are_numbered_once_and_lose_nothing(tmp_path):
    def train():
        for _ in range(10_000):
            sl.log_summed("n", 1)
            run.step()

    run, interval = start(tmp_path), sys.getswitchinterval()
    threads = [threading.Thread(target=train) for _ in range(3)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert run.global_step == 30_000
    assert sum(stored(run)["n"].values()) == 30_000
