import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import launch
import pytest
import torch.distributed as dist

from steplog.ranks import Link, LinkError, find_link


def tcp_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture(params=["tcp", "file"])
def store(request, tmp_path, capfd):
    yield tcp_store() if request.param == "tcp" else dist.FileStore(str(tmp_path / "store"))
    assert capfd.readouterr().err == ""


class Watched:
    """A real store that lists its calls, and runs `before` ahead of each."""

    def __init__(self, store, before=lambda name: None):
        self.store, self.before, self.calls = store, before, []

    def clone(self):
        return self

    def __getattr__(self, name):
        method = getattr(self.store, name)
        if not callable(method) or name == "has_extended_api":
            return method

        def call(*args):
            self.before(name)
            self.calls.append(name)
            return method(*args)

        return call


def until(attempt):
    deadline = time.monotonic() + 60
    while not (result := attempt()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return result


def deliver(hub, *spokes):
    received = []
    for _ in range(2000):
        for spoke in spokes:
            spoke.pump(False)
        received += hub.poll()
        if not any(spoke.backlog for spoke in spokes):
            return received
    raise AssertionError("a backlog remains")


def channel(store, world_size, name="run"):
    link = Link(store)
    spokes = [link.spoke(name, rank, world_size) for rank in range(1, world_size)]
    return link.hub(name, world_size), spokes


def keys(store):
    if not hasattr(store, "list_keys"):
        pytest.skip("the rest of this test lists the store's keys, which this torch cannot")
    return [key for key in store.list_keys() if "steplog" in key]


def test_twenty_megabytes_travel_whole_in_both_directions(store):
    big = random.Random(0).randbytes(20_000_000)
    hub, spokes = channel(store, 3)
    for message in (b"", big, b"after"):
        spokes[0].send(message)
    assert deliver(hub, *spokes) == [(1, b""), (1, big), (1, b"after")]

    hub.send([1, 2], big)
    hub.send([2], b"")
    assert not hub.all_read()
    hub.flush()
    assert spokes[0].pump(True) == [big]
    assert spokes[1].pump(True) == []  # It has only now greeted the hub.
    hub.poll()
    assert not hub.all_read()
    assert spokes[1].pump(True) == [big, b""]
    assert hub.all_read()
    assert not [key for key in keys(store) if "parcel" in key or "letter" in key]


def test_concurrent_senders_are_heard_exactly_once_and_in_order(store):
    messages = [b"%d" % number * (number % 7) for number in range(300)]

    def sender(rank):
        spoke = Link(store).spoke("run", rank, 5)
        until(lambda: spoke.pump(True) or spoke.joined)
        for message in messages:
            spoke.send(message)
            spoke.pump(False)
        until(lambda: spoke.pump(False) or not spoke.backlog)

    hub, received = Link(store).hub("run", 5), []
    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(sender, rank) for rank in range(1, 5)]
        while not all(future.done() for future in senders):
            received += hub.poll()
        for future in senders:
            future.result()
    received += hub.poll()
    for rank in range(1, 5):
        assert [message for sender, message in received if sender == rank] == messages


@pytest.mark.parametrize("seed", range(8))
def test_no_interleaving_of_store_calls_loses_or_repeats_a_message(store, seed):
    chance, received, running = random.Random(seed), [], set()
    to_send = {rank: [b"%d" % number for number in range(60)] for rank in (1, 2)}

    def act(name=None):
        rank = chance.randrange(3)
        if rank in running:
            return
        running.add(rank)
        if rank == 0:
            received.extend(hub.poll())
        else:
            if to_send[rank]:
                spokes[rank - 1].send(to_send[rank].pop(0))
            spokes[rank - 1].pump(False)
        running.remove(rank)

    watched = Watched(store, before=act)
    hub, spokes = channel(watched, 3)
    while any(to_send.values()):
        act()
    watched.before = lambda name: None
    received += deliver(hub, *spokes)
    for rank in (1, 2):
        assert [int(message) for sender, message in received if sender == rank] == list(range(60))


def test_a_spoke_advances_though_the_hub_polls_between_all_its_calls(store):
    # On one connection: a TCPStore does not acknowledge writes, so another could overtake them.
    hub, received = Link(Watched(store)).hub("run", 2), []
    eager = Watched(store, before=lambda name: received.extend(hub.poll()))
    spoke = Link(eager).spoke("run", 1, 2)
    spoke.send(b"once")
    spoke.pump(False)
    assert spoke.backlog == 0
    assert received == [(1, b"once")]


def test_nothing_crosses_a_restart_or_between_channels(store):
    hub, spokes = channel(store, 4)
    spokes[0].send(b"seen")
    deliver(hub, spokes[0])
    hub.send([1, 2], b"stale")
    hub.flush()
    for spoke in spokes:
        spoke.send(b"stale")
        spoke.pump(False)
    hub.poll()

    hub, spokes = channel(store, 3)
    other_hub, (other,) = channel(store, 2, "other")
    assert hub.poll() == []
    other.send(b"elsewhere")
    for spoke in spokes:
        spoke.send(b"fresh")
    assert deliver(other_hub, other) == [(1, b"elsewhere")]
    assert deliver(hub, *spokes) == [(1, b"fresh"), (2, b"fresh")]
    assert [spoke.pump(True) for spoke in spokes] == [[], []]


def test_the_store_stays_bounded_while_rank_0_stalls(store):
    link = Link(store)
    hub, spoke = link.hub("run", 1024), link.spoke("run", 5, 1024)
    spoke.pump(True)
    hub.poll()
    messages = [bytes([number]) * 3000 for number in range(100)]
    for message in messages:
        spoke.send(message)
        spoke.pump(False)
    held = sum(len(store.get(key)) for key in keys(store) if "inbox" in key)
    assert 60_000 < held <= 65_536
    assert spoke.backlog >= 300_000 - held
    assert deliver(hub, spoke) == [(5, message) for message in messages]


def test_store_calls_do_not_grow_with_ranks_and_idleness_is_nearly_free():
    watched = Watched(tcp_store())
    hub, spokes = channel(watched, 1024)

    def calls(action):
        watched.calls.clear()
        action()
        return len(watched.calls)

    assert calls(lambda: spokes[0].pump(False)) == 0
    for _ in range(2):
        for spoke in spokes:
            spoke.send(b"step")
        assert len(deliver(hub, *spokes)) == 1023
    assert calls(hub.poll) == 1
    for spoke in spokes:
        spoke.send(b"step")
        spoke.pump(False)
    assert calls(hub.poll) == 4
    hub.send(range(1, 1024), b"answer")
    assert calls(hub.flush) == 1
    assert calls(hub.all_read) == 1


def test_closing_leaves_no_keys_and_tells_the_spokes(store):
    hub, (sender, waiter, late) = channel(store, 4)
    sender.send(b"a")
    waiter.send(b"b")
    deliver(hub, sender, waiter)
    late.pump(True)
    hub.poll()
    sender.send(b"unread")
    sender.pump(False)
    hub.send([1, 2], b"unread")
    hub.send([2, 3], b"unread" * 10_000)
    hub.flush()
    hub.close()
    assert not sender.has_unposted
    sender.send(b"too late")
    with pytest.raises(LinkError, match="closed"):
        sender.pump(False)
    assert sender.has_unposted
    with pytest.raises(LinkError, match="closed"):
        until(lambda: waiter.pump(True))
    assert keys(store) == []


@pytest.mark.parametrize("connected", [True, False])
def test_a_dead_server_raises_link_error(connected):
    server = tcp_store()
    client = dist.TCPStore("127.0.0.1", server.port)
    hub, (spoke,) = channel(dist.PrefixStore("group", client), 2)
    if connected:
        hub.poll()
    del server
    spoke.send(b"lost")
    for action in (hub.poll, hub.all_read, lambda: spoke.pump(False), hub.close):
        with pytest.raises(LinkError, match="store failed"):
            action()


@pytest.mark.parametrize("meeting", ["env://", "file://{}/store"])
def test_a_link_works_after_the_process_group_is_destroyed(meeting, tmp_path):
    def work(rank):
        assert find_link() is None
        dist.init_process_group("gloo", meeting.format(tmp_path), rank=rank, world_size=2)
        link = find_link()
        assert find_link() is link
        dist.barrier()
        dist.destroy_process_group()
        gc.collect()
        assert find_link() is None
        if rank == 1:
            spoke = link.spoke("run", 1, 2)
            spoke.send(b"question")
            return until(lambda: spoke.pump(True))
        hub = link.hub("run", 2)
        received = until(hub.poll)
        hub.send([1], b"answer")
        hub.flush()
        until(hub.all_read)
        hub.close()
        return received

    outcomes = launch.ranks(2, work, init=False)
    assert [o.value for o in outcomes] == [[(1, b"question")], [b"answer"]]
    assert [o.stderr for o in outcomes] == ["", ""]


def test_a_process_group_has_one_link_which_is_freed_with_it():
    def work(rank):
        old = weakref.ref(find_link())
        shared = find_link() is old()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return shared, old() is None and find_link() is not None

    assert launch.ranks(1, work)[0].value == (True, True)


def test_a_torchrun_restart_starts_clean_on_the_agents_store():
    source = """
        import os, time
        import torch.distributed as dist
        from steplog.ranks import find_link, get_rank, initialize_distributed_training

        initialize_distributed_training()
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"].encode()
        if get_rank() == 1:
            spoke = find_link().spoke("run", 1, 2)
            spoke.send(attempt)
            while not spoke.pump(True):
                time.sleep(0.01)
            if attempt == b"0":
                spoke.send(b"stale")
                spoke.pump(False)
                os._exit(1)
        else:
            hub = find_link().hub("run", 2)
            while not (received := hub.poll()):
                time.sleep(0.01)
            print(received, flush=True)
            hub.send([1], b"thanks")
            hub.flush()
    """
    result = launch.script(source, nproc=2, torchrun_args=["--max-restarts=1"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["[(1, b'0')]", "[(1, b'1')]"]
    assert "[c10d]" not in result.stderr
