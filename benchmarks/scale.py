"""Rank 0 of 1,024 ranks with 20 meters each, through a real TCPStore.

Three processes: the store's server, as under torchrun; rank 0, a real `Run` with the default logger
on torch's "fake" process group, which supplies only a size and the store; and the other 1,023
ranks. Those are real spokes that share one connection. They send messages that a real `Reducer` has
built beforehand, when a follower would: on a worker's tick, at least `POST_INTERVAL` apart, each
rank at its own phase. "Latest post" shows how far this machine fell behind that schedule.

Rank 0's figure is `time.process_time` from after the first step, in which ranks join and declare
their meters, until the last step's rows are on disk. It is the mean step of one run for each
period, whatever `--repeats` says. Every merged value is checked against NumPy's.

The store's keys and bytes are read after each tick's posts; the peaks of the first and second half
are compared. The server's CPU time includes those reads.
"""

import contextlib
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
from steplog.runtime.worker.thread import TICK

WORLD = 1024
#: As in `Follower._post`.
POST_INTERVAL = min(WORLD / 4096, 0.25)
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
    now, posted_at = TICK * (rank * 0.618 % 1), -POST_INTERVAL * rank / WORLD
    while sent < steps:
        finished = min(1 + int(now / period), steps)
        if finished > sent and now - posted_at >= POST_INTERVAL:
            posts.append((now, message(sent, finished)))
            sent, posted_at = finished, now
        now += TICK
    return first, posts


def _deliver(spokes: list[Any]) -> None:
    while spokes := [spoke for spoke in spokes if spoke.backlog]:
        for spoke in spokes:
            spoke.pump(expecting=False)
        time.sleep(TICK)


def _contents(store: Any) -> tuple[int, int]:
    keys, absent = store.list_keys(), b"absent"
    # `get` would wait for a key that has just been deleted. Only inboxes hold more than a counter.
    inboxes = [store.compare_set(key, absent, absent) for key in keys if "/inbox/" in key]
    return len(keys), sum(map(len, keys)) + sum(len(each) for each in inboxes if each != absent)


def other_ranks(period: float) -> Figures:
    built = {rank: _posts(rank, period) for rank in range(1, WORLD)}
    store, link = _join_world(1), find_link()
    assert link is not None
    spokes = {rank: link.spoke("run-0", rank, WORLD) for rank in built}
    ticks: dict[int, list[tuple[float, int, bytes]]] = {}
    for rank, (first, posts) in built.items():
        spokes[rank].send(first)
        for due, post in posts:
            ticks.setdefault(int(due / TICK), []).append((due, rank, post))
    _deliver(list(spokes.values()))

    start, lag, samples = receive("start"), 0.0, []
    for tick in range(max(ticks) + 1):
        for due, rank, post in sorted(ticks.get(tick, [])):
            if (late := time.monotonic() - start - due) < 0:
                time.sleep(-late)
            lag = max(lag, late)
            spokes[rank].send(post)
            spokes[rank].pump(expecting=False)
        if tick in ticks:
            samples.append(_contents(store))
        sleep_until(start + (tick + 1) * TICK)
        for spoke in spokes.values():
            if spoke.backlog:
                spoke.pump(expecting=False)
    _deliver(list(spokes.values()))
    announce("posted", True)

    receive("measured")
    for spoke in spokes.values():
        spoke.send(wire.encode([Closed("finished")]))
    # Rank 0 closes the channel once it has these, perhaps before the last spoke sees that it has.
    with contextlib.suppress(LinkError):
        _deliver(list(spokes.values()))
    announce("left", True)
    early, late = (half.max(axis=0).tolist() for half in np.array_split(np.array(samples), 2))
    return {"lag": lag * 1e3, "early": early, "late": late}


def rank_zero(period: float) -> Figures:
    _join_world(0)
    first, *prepared = workload.as_dicts(_values(0, period))
    with sl.Run("run") as run:
        sl.log_dict(first)
        run.step()
        run.flush()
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
        got = together(*(partial(role, period) for role in (server, rank_zero, other_ranks)))
        (early_keys, early_bytes), (keys, size) = got["early"], got["late"]
        pace = f"{period * 1e3:,.0f} ms steps"
        yield Row(f"{pace}: rank 0's CPU a step", got["rank 0"], "ms", at_most=3)
        yield Row(f"{pace}: server's CPU a step", got["server"], "ms")
        # A receipt for each rank, the epoch and two inboxes.
        yield Row(f"{pace}: peak keys, late", keys, "", ("early", early_keys), at_most=WORLD + 2)
        early = ("early", early_bytes / 1e3)
        yield Row(f"{pace}: peak size, late", size / 1e3, "kB", early, ratio_at_most=2)
        yield Row(f"{pace}: latest post", got["lag"], "ms")
