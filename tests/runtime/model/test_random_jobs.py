"""Random scripts on real ranks store and return what plain arithmetic says.

`STEPLOG_TEST_SEEDS=500` runs the seeds below 500, and `STEPLOG_TEST_SEEDS=17:18` only seed 17.
"""

import json
import os
import signal
import time

import pytest
import torch.distributed as dist
from launch import ranks, stored
from runtime.model.arithmetic import Model
from runtime.model.scripts import WEIGHTED, Meter, script
from single import Total, tuned

import steplog as sl
from steplog._base.python310 import add_note

SEEDS = range(*map(int, os.environ.get("STEPLOG_TEST_SEEDS", "12").split(":")))


def plain(value):
    return [float(sum(value.counts)), value.sum] if isinstance(value, sl.Histogram) else value


class Player:
    """Has a method for each verb of a script."""

    def __init__(self, rank, job, folder):
        self.rank, self.world_size, self.folder = rank, job.world_size, folder
        self.run = tuned(relay_from=3)(
            folder / "run", log_every=job.log_every, loggers=[], timeout=60
        )
        self.groups = []
        self.pause, self.barrier = time.sleep, dist.barrier
        self.step, self.rewind = self.run.step, self.run.rewind
        self.flush, self.state_dict = self.run.flush, self.run.state_dict

    def log(self, name, value, weight):
        meter = Meter.named(name)
        with sl.replicated(meter.replicas(self.rank, self.world_size)):
            if meter.kind == "dict":
                sl.log_dict({name: value}, weight)
            elif meter.kind == "meter":
                sl.log_meter(name, Total, reset=meter.reset, value=value)
            else:
                options = {"weight": weight} if meter.kind in WEIGHTED else {}
                getattr(sl, f"log_{meter.kind}")(name, value, reset=meter.reset, **options)

    def write(self, name, value, step):
        self.run.write({name: value}, step)

    def enter(self, name, divert, local):
        self.groups.append(sl.group(name, divert=divert, local=local).__enter__())

    def leave(self, failed):
        self.left = self.groups.pop()
        self.left.__exit__(*((KeyError, KeyError(), None) if failed else (None, None, None)))

    def compute_group(self):
        self.report(self.left.compute())

    def compute(self):
        self.report(self.run.compute())

    def report(self, values):
        """Print, since a rank that is killed returns nothing."""
        print(json.dumps({name: plain(value) for name, value in values.items()}), flush=True)

    def save(self, number):
        (self.folder / f"{number}.json").write_text(json.dumps(self.run.state_dict()))

    def load(self, number):
        self.run.load_state_dict(json.loads((self.folder / f"{number}.json").read_text()))

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)


def play(rank, job, folder):
    player = Player(rank, job, folder)
    with player.run:
        for caller, verb, args in job.calls:
            if caller == rank:
                getattr(player, verb)(*args)


def differences(what, got, expected):
    return [
        f"{what}, {key}: got {got.get(key)}, expected {expected.get(key)}"
        for key in sorted(got.keys() | expected.keys())
        if (key in got) != (key in expected)
        or plain(got[key]) != pytest.approx(expected[key], rel=1e-9, abs=1e-7)
    ]


def check(job, model, folder):
    outcomes = ranks(job.world_size, play, job, folder, check=False)
    for outcome in outcomes:
        assert outcome.exitcode == (-signal.SIGKILL if job.killed else 0), outcome.stderr
    wrong = []
    for rank, results in enumerate(model.play(job)):
        lines = outcomes[rank].stdout.splitlines()
        for number, (line, expected) in enumerate(zip(lines, results, strict=True)):
            wrong += differences(f"result {number} of rank {rank}", json.loads(line), expected)
    if not job.killed:  # What a kill leaves is known only once the next job has hidden the rest.
        got, expected = stored(folder / "run"), model.visible()
        for name in sorted(got.keys() | expected.keys()):
            wrong += differences(name, got.get(name, {}), expected.get(name, {}))
    assert not wrong, "\n".join([*wrong, *(outcome.stderr for outcome in outcomes)])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_script_gives_the_numbers_of_plain_arithmetic(seed, tmp_path):
    jobs, model = script(seed), Model()
    for count, job in enumerate(jobs, 1):
        try:
            check(job, model, tmp_path)
        except Exception as error:
            add_note(error, f"Seed {seed} (STEPLOG_TEST_SEEDS={seed}:{seed + 1}) ran these jobs:")
            add_note(error, "\n".join(map(str, jobs[:count])))
            raise
