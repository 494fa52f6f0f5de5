import os
import random
import signal
import sys
import time

import launch
import pytest
import torch.distributed as dist
from single import start

import steplog as sl
from steplog.ranks import Link, relay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Relays need Linux's sockets.")


class Counted:
    """A real store that counts the appends to it, and runs `before` ahead of each call."""

    def __init__(self):
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.appends, self.before = 0, lambda: None

    def clone(self):
        return self

    def __getattr__(self, name):
        self.before()
        self.appends += name == "append"
        return getattr(self.store, name)


class Job:
    """Rank 0 and the spokes of two nodes, which have joined. Time passes when the test says."""

    def __init__(self, monkeypatch):
        self.now, self.store, self.heard = 0.0, Counted(), {rank: [] for rank in range(1, 9)}
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        link = Link(self.store)
        self.hub = link.hub("run", 9)
        self.spokes = {rank: link.spoke("run", rank, 9, "ab"[rank > 4]) for rank in self.heard}
        for _ in range(4):
            for spoke in self.spokes.values():
                spoke.pump(True)
            self.poll()
        assert [rank for rank, spoke in self.spokes.items() if spoke.is_relay] == [1, 5]
        self.store.appends = 0

    def poll(self):
        for rank, message in self.hub.poll():
            self.heard[rank].append(message)

    def send(self, message, *ranks):
        for rank in ranks:
            self.spokes[rank].send(message)
        self.pump(*ranks)

    def pump(self, *ranks):
        for rank in ranks:
            self.spokes[rank].pump(False)
        self.poll()


@pytest.fixture
def job(monkeypatch):
    job = Job(monkeypatch)
    yield job
    for spoke in job.spokes.values():
        spoke.close()


def test_a_node_posts_once_for_all_its_ranks(job):
    job.send(b"step", *range(8, 0, -1))
    job.pump(*range(1, 9))
    assert job.store.appends == 2
    assert list(job.heard.values()) == [[b"step"]] * 8
    assert not any(spoke.backlog for spoke in job.spokes.values())


def test_what_is_urgent_or_large_takes_no_detour(job):
    job.send(b"first", 2)
    job.spokes[2].pump(False, urgent=True)
    job.send(large := bytes(relay.MAX_BYTES), 3)
    assert (job.heard[2], job.heard[3]) == ([b"first"], [large])


def test_a_hung_relay_delays_its_node_once_and_repeats_nothing_when_it_wakes(job):
    job.send(b"one", 2, 3)
    assert job.heard[2] == []
    job.now += relay.PATIENCE
    job.pump(2, 3)
    job.send(b"two", 2, 3)
    assert job.heard[2] == job.heard[3] == [b"one", b"two"]
    job.now += relay.DISTRUST
    job.store.appends = 0
    job.send(b"three", 2, 3, 1)
    assert job.store.appends == 1
    assert job.heard[2] == job.heard[3] == [b"one", b"two", b"three"]


def test_a_neighbour_takes_the_place_of_a_relay_that_is_gone(job):
    job.spokes[1].close()
    job.send(b"one", 3)
    job.send(b"two", 2, 4, 3)
    assert job.spokes[3].is_relay
    assert job.store.appends == 2
    assert [job.heard[rank] for rank in (2, 3, 4)] == [[b"two"], [b"one", b"two"], [b"two"]]


@pytest.mark.parametrize("seed", range(8))
def test_no_interleaving_pause_or_death_loses_or_repeats_a_message(job, seed):
    chance, running, dead = random.Random(seed), set(), set()
    sent = dict.fromkeys(job.spokes, 0)

    def act():
        rank = chance.randrange(9)
        if rank in running or rank in dead or len(running) > 2:
            return
        running.add(rank)
        job.now += chance.choice([0.001] * 200 + [relay.PATIENCE, relay.DISTRUST])
        if not rank:
            job.poll()
        elif job.spokes[rank].is_relay and chance.random() < 0.005:
            job.spokes[rank].close()
            dead.add(rank)
        else:
            if chance.random() < 0.5:
                job.spokes[rank].send(b"%d" % sent[rank])
                sent[rank] += 1
            job.spokes[rank].pump(False, urgent=chance.random() < 0.05)
        running.remove(rank)

    job.store.before = act
    for _ in range(600):
        act()
    job.store.before = lambda: None
    for _ in range(4):
        job.now += relay.PATIENCE
        job.pump(*job.spokes.keys() - dead)
    for rank, heard in job.heard.items():
        count = len(heard) if rank in dead else sent[rank]
        assert list(map(int, heard)) == list(range(count))


@pytest.mark.parametrize("fault", [None, signal.SIGKILL, signal.SIGSTOP])
def test_on_real_ranks_the_others_are_heard_and_a_failed_relay_is_named(tmp_path, fault):
    def points():
        return sl.open_run(tmp_path).series("ranks")

    def work(rank):
        run = start(tmp_path, {"relay_from": 2, "patience": 2.0}, timeout=60 if rank else 6)
        sl.log_summed("ranks", 10**rank)
        run.step()
        run.flush()
        is_relay = bool(rank) and run._session.engine.spoke.is_relay
        relays = [None] * 4
        dist.all_gather_object(relays, is_relay and os.getpid())
        if not rank:
            (tmp_path / "relay").write_text(str(relays.index(max(relays))))
        dist.barrier()
        if is_relay and fault:
            os.kill(os.getpid(), fault)
        for _ in range(10):
            sl.log_summed("ranks", 10**rank)
            run.step()
            time.sleep(0.05)
        launch.until(lambda: len(points()) == 11 and not points().provisional.any())
        run.close()  # Only now, since closing would go round the relay.
        if not rank and fault == signal.SIGSTOP:
            os.kill(max(relays), signal.SIGKILL)
        return sum(map(bool, relays))

    outcomes = launch.ranks(4, work, check=False)
    failed = int((tmp_path / "relay").read_text())
    assert outcomes[0].value == 1
    assert points().values.tolist() == [1111] + [1111 - 10**failed * bool(fault)] * 10
    assert set(points().missing.values()) == ({(failed,)} if fault else set())
    assert (f"Going on without rank {failed}:" in outcomes[0].stderr) == bool(fault)
