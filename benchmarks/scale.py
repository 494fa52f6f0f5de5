"""Rank 0 of 1,024 ranks with 20 meters each, through a real TCPStore.

Three processes: the store's server, as under torchrun; rank 0, a real `Run` with the default logger
on torch's "fake" process group, which supplies only a size and the store; and the other 1,023
ranks. Those are real spokes, 8 to a node with a real relay among them, that share one connection.
They send messages that a real `Reducer` has built beforehand, when a follower would: each rank ends
its steps up to `SKEW` late, and each node's clock has its own phase. "Latest post" shows how far
this machine fell behind that schedule. They send no system samples, and listen for no call.

The server's figure stands beside that of the same job without relays.

Rank 0's figure is `time.process_time` from after the first step, in which ranks join and declare
their meters, until the last step's rows are on disk. It is the mean step of one run for each
period, whatever `--repeats` says. Every merged value is checked against NumPy's.

The store's keys and bytes are read at each tick of a further run; the peaks of its first and second
half are compared.
"""

import contextlib
import resource
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import steplog as sl
from benchmarks import workload
from benchmarks.processes import (
    Figures,
    announce,
    host_store,
    join_store,
    receive,
    sleep_until,
    together,
)
from benchmarks.table import Row
from steplog.merging.protocol.messages import Closed
from steplog.merging.protocol.specs import Spec
from steplog.merging.reducer import Declare, Reducer
from steplog.meters import Kind
from steplog.ranks import LinkError, find_link
from steplog.runtime.worker import wire
from steplog.runtime.worker.follower import RELAY_LAG, next_post
from steplog.runtime.worker.thread import TICK

WORLD, NODE, SKEW = 1024, 8, 0.01
#: Measured steps, by the seconds that one takes.
STEPS = {1.0: 5, 0.25: 12, 0.05: 60}


def _join_world(rank: int) -> Any:
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    store = join_store()
    dist.init_process_group("fake", store=store, rank=rank, world_size=WORLD)
    return store


def _values(rank: int, period: float) -> Any:
    return workload.values(1 + STEPS[period], seed=rank)


def _posts(rank: int, period: float) -> tuple[bytes, list[tuple[float, bytes]]]:
    """Return a rank's first message, and the later ones with the seconds at which they are due."""
    table = _values(rank, period)
    steps, count = table.shape
    entries = np.ones((steps, count + 1, 3))
    entries[:, :count, 0], entries[:, :count, 1] = np.arange(1, count + 1), table
    for index in range(steps):
        entries[index, count] = -(index + 1), time.time(), (index + 1) * period * 1e9

    def refuse(key: str, message: str) -> None:
        raise AssertionError(message)

    folder = Reducer(rank, 1, refuse, WORLD)

    def message(start: int, stop: int) -> bytes:
        folder.feed(entries[start:stop].ravel().tolist(), [])
        return wire.encode(folder.take())

    folder.feed([0] * 3 * count, [Declare(0, Spec(n, Kind.AVERAGE)) for n in workload.NAMES])
    first, posts, sent = message(0, 1), [], 1
    phase, late, post_at = rank // NODE * 0.618 % 1, SKEW * (rank * 0.618 % 1), 0.0
    while sent < steps:
        now = max(sent * period + late, post_at)
        finished = min(1 + int((now - late) / period + 1e-9), steps)
        posts.append((now, message(sent, finished)))
        sent, post_at = finished, next_post(now + phase + 1e-9, WORLD) - phase
    return first, posts


def _deliver(spokes: list[Any]) -> None:
    while any(spoke.backlog for spoke in spokes):
        for spoke in spokes:
            spoke.pump(expecting=False)
        time.sleep(TICK / 4)


def _contents(store: Any) -> tuple[int, int]:
    keys, absent = store.list_keys(), b"absent"
    # `get` would wait for a key that has just been deleted. Only inboxes hold more than a counter.
    inboxes = [store.compare_set(key, absent, absent) for key in keys if "/inbox/" in key]
    return len(keys), sum(map(len, keys)) + sum(len(each) for each in inboxes if each != absent)


def other_ranks(period: float, relays: bool, watched: bool) -> Figures:
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    built = {rank: _posts(rank, period) for rank in range(1, WORLD)}
    store, link = _join_world(1), find_link()
    assert link is not None
    spokes = {r: link.spoke("run-0", r, WORLD, str(r // NODE) if relays else None) for r in built}
    for rank, (first, _) in built.items():
        spokes[rank].send(first)
    _deliver(list(spokes.values()))

    # Each round of a follower: when, whose, and what it posts. Rank 0 stands for taking a sample.
    end = max(posts[-1][0] for _, posts in built.values()) + 2 * TICK
    rounds = [(float(due), 0, b"") for due in np.arange(0, end, TICK) if watched]
    for rank, (_, posts) in built.items():
        lag = RELAY_LAG * spokes[rank].is_relay
        for (due, post), (until, _) in zip(posts, [*posts[1:], (end, b"")], strict=True):
            rounds.append((due + lag, rank, post))
            ticks = np.arange(due + lag, until, TICK)[1 : None if lag else 3]
            rounds += [(float(tick), rank, b"") for tick in ticks]
    rounds.sort()
    announce("ready", True)
    start, lag, samples = receive("start"), 0.0, []
    for due, rank, post in rounds:
        if (late := time.monotonic() - start - due) < 0:
            time.sleep(-late)
        if not rank:
            samples.append(_contents(store))
            continue
        if post:
            lag = max(lag, late)
            spokes[rank].send(post)
        spokes[rank].pump(expecting=False)
    _deliver(list(spokes.values()))
    announce("posted", True)

    receive("measured")
    for spoke in spokes.values():
        spoke.send(wire.encode([Closed("finished")]))
    # Rank 0 closes the channel once it has these, perhaps before the last spoke sees that it has.
    with contextlib.suppress(LinkError):
        _deliver(list(spokes.values()))
    announce("left", True)
    if not watched:
        return {"lag": lag * 1e3}
    early, late = (half.max(axis=0).tolist() for half in np.array_split(np.array(samples), 2))
    return {"early": early, "late": late}


def rank_zero(period: float) -> Figures:
    _join_world(0)
    first, *prepared = workload.as_dicts(_values(0, period))
    with sl.Run("run") as run:
        sl.log_dict(first)
        run.step()
        run.flush()
        receive("ready")
        time.sleep(2.5)  # The health checks import psutil meanwhile.
        start, spent = time.monotonic() + 0.05, time.process_time()
        announce("start", start)
        for index, row in enumerate(prepared, 1):
            sleep_until(start + index * period)
            sl.log_dict(row)
            run.step()
        receive("posted")  # Waiting in `flush` would make the worker poll faster than in training.
        run.flush()
        spent = time.process_time() - spent
        announce("measured", True)
    announce("closed", True)
    workload.check_stored(np.mean([_values(rank, period) for rank in range(WORLD)], axis=0))
    return {"rank 0": spent / STEPS[period] * 1e3}


def server(period: float) -> Figures:
    store = host_store()
    receive("start")
    # This thread only waits for files; the server has its own.
    spent = time.process_time() - time.thread_time()
    receive("measured")
    spent = time.process_time() - time.thread_time() - spent
    receive("closed")
    receive("left")
    del store
    return {"server": spent / STEPS[period] * 1e3}


def rows(options: Namespace) -> Iterator[Row]:
    for period in STEPS:
        got, direct, sizes = (
            together(
                partial(server, period),
                partial(rank_zero, period),
                partial(other_ranks, period, *how),
            )
            for how in ((True, False), (False, False), (True, True))
        )
        (early_keys, early_bytes), (keys, size) = sizes["early"], sizes["late"]
        pace = f"{period * 1e3:,.0f} ms steps"
        yield Row(f"{pace}: rank 0's CPU a step", got["rank 0"], "ms", at_most=3)
        peer = ("no relays", direct["server"])
        yield Row(f"{pace}: server's CPU a step", got["server"], "ms", peer, ratio_at_most=0.25)
        # A receipt for each rank, the epoch and two inboxes.
        yield Row(f"{pace}: peak keys, late", keys, "", ("early", early_keys), at_most=WORLD + 2)
        early = ("early", early_bytes / 1e3)
        yield Row(f"{pace}: peak size, late", size / 1e3, "kB", early, ratio_at_most=2)
        yield Row(f"{pace}: latest post", got["lag"], "ms")
