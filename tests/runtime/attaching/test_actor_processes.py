"""Actors in real processes, however they are started and however they end."""

import json
import textwrap

import pytest
from launch import script, stored
from markdown_files import ROOT

import steplog as sl

PRELUDE = """
import multiprocessing as mp, os, signal, sys, threading, warnings
import steplog as sl

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
FOLDER, fork = sys.argv[1], mp.get_context("fork")

def play(run, returns):
    for value in returns:
        sl.log_averaged("return", value)
        run.step()

def act(name, returns=(1, 2, 3), end=lambda run: None):
    run = sl.attach(FOLDER, name)
    play(run, returns)
    end(run)

def started(*args, context=fork, target=act, **options):
    (child := context.Process(target=target, args=args, **options)).start()
    return child

def train(steps, resume=None, **options):
    run = sl.Run(FOLDER, loggers=[], health=False, **options)
    if resume is not None:
        run.rewind(resume)
    for _ in range(steps):
        sl.log_averaged("loss", 1.0)
        run.step()
    run.flush()
    return run

def killed(run):
    run.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""
THREE = {1: 1, 2: 2, 3: 3}


def job(folder, main, *args, code=0, **options):
    body = textwrap.indent(textwrap.dedent(main), "    ")
    done = script(f"{PRELUDE}\nif __name__ == '__main__':\n{body}", folder, *args, **options)
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


def returns(folder):
    found = stored(folder).items()
    return {name.removesuffix("/return"): each for name, each in found if name != "loss"}


def manifests(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/manifest.json"))]


def test_sixteen_actors_lose_nothing_before_and_after_the_trainer_and_over_restarts(tmp_path):
    main = """
        def first_life(i):
            run = sl.attach(FOLDER, f"actor/{i}")
            play(run, range(100 * i, 100 * i + 10))
            run.flush()
            opened.release()
            go.wait()
            play(run, range(100 * i + 10, 100 * i + 20))
            if i % 2:
                killed(run)

        opened, go = fork.Semaphore(0), fork.Event()
        actors = [started(i, target=first_life) for i in range(8)]
        for _ in actors:
            opened.acquire()
        run = train(5, config={"lr": 1})
        actors += [started(i, target=first_life) for i in range(8, 16)]
        go.set()
        for i, actor in enumerate(actors):
            actor.join()
            actors[i] = started(f"actor/{i}", range(100 * i + 20, 100 * i + 30))
        run.close()
        for actor in actors:
            actor.join()
    """
    assert job(tmp_path, main) == ""
    assert returns(tmp_path) == {
        f"actor/{i}": {step + 1: 100 * i + step for step in range(30)} for i in range(16)
    }
    run = sl.open_run(tmp_path)
    assert (run.status, run.config, run.damage) == ("finished", {"lr": 1}, [])
    assert run.series("loss").steps.tolist() == [1, 2, 3, 4, 5]


def test_children_that_never_close_keep_all_their_steps(tmp_path):
    main = """
        def wait(run):
            ready.release()
            threading.Event().wait()

        ready, run = fork.Semaphore(0), train(2)
        methods = mp.get_all_start_methods()
        children = [started(method, context=mp.get_context(method)) for method in methods]
        terminated = started("terminated", (1, 2, 3), wait)
        started("daemon", (1, 2, 3), wait, daemon=True)
        ready.acquire(), ready.acquire()
        terminated.terminate()
        for child in [*children, terminated]:
            child.join()
        assert terminated.exitcode == -signal.SIGTERM
        if not os.fork():
            act("bare", end=lambda run: (run.flush(), os._exit(0)))
        with fork.Pool(2) as pool:  # which terminates its workers
            pool.map(act, ["pool/0", "pool/1", "pool/2"])
    """
    assert job(tmp_path, main) == ""
    names = "fork spawn forkserver terminated daemon bare pool/0 pool/1 pool/2"
    assert returns(tmp_path) == dict.fromkeys(names.split(), THREE)
    ends = {each["attached"]["name"]: each["status"] for each in manifests(tmp_path)[1:]}
    assert (ends["fork"], ends["spawn"], ends["daemon"]) == ("finished", "finished", "interrupted")
    assert sl.open_run(tmp_path).status == "finished"


def test_a_failing_actor_leaves_the_trainer_alone_and_can_be_found(tmp_path):
    main = """
        def fail():
            with sl.attach(FOLDER, "bad", health=True) as run:
                play(run, [1] * 50 + [float("nan")])
                raise RuntimeError("the simulator broke")

        with train(2, config={"lr": 1}):
            started(target=fail).join()
            assert sl.open_run(FOLDER).status == "running"
        started(target=fail).join()
    """
    job(tmp_path, main)
    run = sl.open_run(tmp_path)
    assert (run.status, run.error, run.config) == ("finished", None, {"lr": 1})
    errors = [line.message for line in run.logs("ERROR")]
    assert [(text[:8], text[-9:]) for text in errors] == [("In bad:\n", "tor broke")] * 2
    assert "Health" not in str(run)


def test_a_child_that_never_closes_fails_by_its_own_exception_only(tmp_path):
    main = """
        started("fork", (1,), sys.exit).join()
        started("spawn", (1,), int, context=mp.get_context("spawn")).join()
        try:
            raise TimeoutError("the actor died")
        except TimeoutError:
            started("restarted").join()
    """
    job(tmp_path, main)
    found = [(each["status"], each["error"]) for each in manifests(tmp_path)]
    assert [status for status, _ in found] == ["failed", "failed", "finished"]
    assert "TypeError: int()" in found[1][1]


def test_a_rerun_after_a_kill_hides_the_old_actors_but_not_those_that_open_before_it(tmp_path):
    main = """
        def first_job():
            run = train(2)  # Its manifest is not written again, so the time of its end is unknown.
            for name in ("before", "after", "gone"):
                started(name, (7, 7), killed).join()
            killed(run)

        started(target=first_job).join()
        started("before").join()
        with train(1):
            started("after").join()
    """
    job(tmp_path, main)
    assert returns(tmp_path) == {"before": {3: 1, 4: 2, 5: 3}, "after": THREE}


def test_two_live_processes_with_one_name_are_told(tmp_path):
    main = """
        first = sl.attach(FOLDER, "a")
        first.flush()
        started("other").join()
        print("then")
        sys.stdout.flush()
        started("a").join()
    """
    done = script(f"{PRELUDE}\n{textwrap.dedent(main)}", tmp_path)
    assert (
        done.stderr.count("under the same name: attempt 1,") == 1 == len(done.stderr.splitlines())
    )


def test_a_forked_child_that_has_not_attached_is_told_of_attach(tmp_path):
    main = """
        run = train(1)
        for call in (lambda: sl.log_averaged("x", 1), run.step, lambda: sl.log("hi")):
            started(target=call).join()
    """
    assert job(tmp_path, main).count("steplog.attach(dir, name)") == 3


def test_a_child_forked_while_the_worker_imports_can_attach(tmp_path):
    main = """
        import time

        def slow(event, arguments):
            is_worker = threading.current_thread().name == "steplog"
            if event == "import" and arguments[0] == "numpy.ma.core" and is_worker:
                importing.set()
                time.sleep(0.3)

        importing, run = threading.Event(), train(1)
        sys.addaudithook(slow)
        # Closing needs numpy.ma.
        threading.Thread(target=lambda: (run.close(), importing.set())).start()
        importing.wait()
        child = started("a")
        child.join(30)
        child.kill()
    """
    assert job(tmp_path, main) == ""
    assert [each["status"] for each in manifests(tmp_path)] == ["finished"] * 2


def test_the_children_of_each_rank_are_no_ranks(tmp_path):
    """They inherit the launcher's variables, and when forked the process group too."""
    main = """
        sl.initialize_distributed_training()
        rank = sl.get_rank()
        with train(2):
            for method in ("fork", "spawn"):
                started(f"{method}/{rank}", context=mp.get_context(method)).join()
    """
    job(tmp_path, main, nproc=2)
    assert returns(tmp_path) == dict.fromkeys(["fork/0", "fork/1", "spawn/0", "spawn/1"], THREE)
    assert [each["world_size"] for each in manifests(tmp_path) if not each["attached"]] == [2]
    assert sl.open_run(tmp_path).status == "finished"


def test_the_example_stores_every_episode_and_learns(tmp_path):
    example = ROOT / "examples/actors.py"
    done = script(example, "--actors=3", "--episodes=100", env={"STEPLOG_DIR": tmp_path})
    assert done.returncode == 0, done.stderr
    assert "steplog:" not in done.stdout + done.stderr
    (run,) = sl.list_runs(tmp_path)
    played = [run.series(f"actor/{i}/return").values for i in range(3)]
    assert [len(each) for each in played] == [100] * 3
    assert -sum(map(sum, played)) == run.series("train/moves").values[-1]
    test = run.series("test/return")
    # Always going right gains 0.8 cells a move, so 7 cells take a little under 8.75 moves.
    assert (run.status, *test.steps, *test.values) == (
        "finished",
        300,
        pytest.approx(-8.6, abs=0.5),
    )


def test_a_group_belongs_to_the_step_before_it_and_the_other_order_warns(tmp_path, caplog):
    with sl.attach(tmp_path) as run:
        for checkpoint in (100, 200):
            run.step(to=checkpoint)
            with sl.group("val"):
                sl.log_averaged("acc", checkpoint)
    series = sl.open_run(tmp_path).series("val/acc")
    assert series.steps.tolist() == series.values.tolist() == [100, 200]
    assert not caplog.text
    with sl.attach(tmp_path) as run:
        with sl.group("test"):
            sl.log_averaged("acc", 1)
        run.step(to=100)
    assert "Call step(to=n) before the group" in caplog.text


def test_an_actor_that_writes_without_stepping_is_told(tmp_path, caplog):
    with sl.attach(tmp_path, "actor") as run:
        for _ in range(2):
            run.write({"return": 1})
            run.step()
        run.write({"return": 1})
        assert not caplog.text
        run.write({"return": 2})
    assert '"return" was written twice at step 2' in caplog.text
