"""Sixteen actors in one run, and a run whose actors have restarted often.

Forked actors each log 3 numbers for 2,000 episodes, 1 ms apart. The figure is an actor's CPU time
from `attach` until it has closed, less that of the same loop without steplog. Every episode is read
back. Then one killed actor's attempt is copied under 16 names, to make folders of 400 and 1,600
attempts. Time is taken to be linear if an attempt costs at most 1.5 times as much in the larger.
"""

import json
import multiprocessing as mp
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import steplog as sl
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row

ACTORS, EPISODES = 16, 2_000
FEW, MANY = 400, 1_600


def act(index: int) -> float:
    start = time.process_time()
    for _ in range(EPISODES):
        time.sleep(0.001)
    idle, start = time.process_time() - start, time.process_time()
    with sl.attach("run", f"actor/{index}") as run:
        for episode in range(EPISODES):
            time.sleep(0.001)
            sl.log_dict({"return": episode, "length": 200, "epsilon": 0.1})
            run.step()
    return time.process_time() - start - idle


def at_once() -> Figures:
    with sl.Run("run", loggers=[]), mp.get_context("fork").Pool(ACTORS) as pool:
        spent = pool.map(act, range(ACTORS), chunksize=1)
    run = sl.open_run("run")
    for index in range(ACTORS):
        assert run.series(f"actor/{index}/return").values.tolist() == list(range(EPISODES))
    return {"episode": sum(spent) / ACTORS / EPISODES * 1e6}


def restarted(attempts: int) -> Figures:
    with sl.attach("model", "actor/0") as run:
        run.flush()
        manifest = json.loads(Path("model/attempt-0001/manifest.json").read_text())
    for i in range(attempts):
        name, step = f"actor/{i % ACTORS}", i // ACTORS + 1
        (folder := Path(f"run/attempt-{i + 1:04d}")).mkdir(parents=True)
        changes = {"attached": {"name": name}, "pid": None, "created": i, "heartbeat": i}
        (folder / "manifest.json").write_text(json.dumps(manifest | changes))
        row = {"step": step, "time": i, "values": {f"{name}/return": step}}
        (folder / "journal-000001.jsonl").write_text(json.dumps(row) + "\n")
    start = time.process_time()
    with sl.attach("run", "actor/0") as run:
        assert run.global_step == attempts // ACTORS
    opened = time.process_time()
    reader = sl.open_run("run")
    assert (reader.status, len(reader.series("actor/1/return"))) == ("finished", attempts // ACTORS)
    return {"open": (opened - start) * 1e3, "read": (time.process_time() - opened) * 1e3}


def rows(options: Namespace) -> Iterator[Row]:
    ways = {"at once": fresh(at_once), FEW: fresh(restarted, FEW), MANY: fresh(restarted, MANY)}
    got = medians(ways, options.repeats)
    yield Row(f"{ACTORS} actors at once, an episode", got["at once"]["episode"], "us")
    for key, work in (("open", "attach and close"), ("read", "open and read an actor's series")):
        peer, most = (f"with {FEW}", got[FEW][key]), 1.5 * MANY / FEW
        yield Row(f"{work}, {MANY:,} attempts", got[MANY][key], "ms", peer, ratio_at_most=most)
