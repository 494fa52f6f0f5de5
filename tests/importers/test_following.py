"""A copy that follows a growing log must always read as a fresh import of it does."""

import itertools
import json
import os
import random
import struct
import time

import numpy as np
import pytest
from google_crc32c import value as crc
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.text.summary_v2 import text_pb

import steplog as sl
from steplog._base.settings import Settings
from steplog.importers import SourceError, convert, find_sources
from steplog.importers.following.live_copy import LiveCopy
from steplog.importers.source import ReadOptions


def record(event):
    def checked(data):
        raw = crc(data)
        return data + struct.pack("<I", ((raw >> 15 | raw << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    data = event.SerializeToString()
    return checked(struct.pack("<Q", len(data))) + checked(data)


def scalar(name, value, step, when=1e9):
    event = Event(wall_time=when, step=step)
    event.summary.value.add(tag=name, simple_value=value)
    return record(event)


def append(path, data):
    with path.open("ab") as file:
        file.write(data.encode() if isinstance(data, str) else data)


def contents(folder):
    run = sl.open_run(folder)
    found = {"config": run.config, "attempts": len(run.attempts)}
    for name, attempt in itertools.product(run.names(), [None, *range(1, len(run.attempts) + 1)]):
        series = run.series(name, attempt=attempt)
        found[name, attempt] = series.steps.tolist(), list(map(repr, series.values))
    return found


class Watched:
    def __init__(self, tmp_path, **settings):
        self.logs, self._fresh = tmp_path / "logs", (tmp_path / f"{i}" for i in itertools.count())
        self.logs.mkdir()
        options = ReadOptions(lambda done, total: None, None, None, Settings(**settings))
        self.copy = LiveCopy(tmp_path / "copy", options)

    def update(self):
        (self.source,) = find_sources(self.logs)
        return self.copy.update(self.source)

    def compare(self):
        folder = self.update()
        assert contents(folder) == contents(convert(self.source, next(self._fresh)).dest)
        return folder


@pytest.mark.parametrize("seed", range(4))
def test_event_files_that_grow_in_any_way_read_as_a_fresh_import(tmp_path, seed):
    rng, watched = random.Random(seed), Watched(tmp_path, event_chunk=200, lost_after=seed % 2 * 60)
    clock, step, unwritten = itertools.count(10**9), 0, {}
    for turn in range(14):
        if not turn or rng.random() < 0.15:
            path = watched.logs / f"events.out.tfevents.{turn:02}"
            unwritten[path] = record(Event(wall_time=next(clock), file_version="brain.Event:2"))
        path = rng.choice([*unwritten, *[max(unwritten)] * 3])
        if turn and rng.random() < 0.25:
            step = rng.randrange(step)
            if rng.random() < 0.5:
                purge = SessionLog(status=SessionLog.START)
                unwritten[path] += record(Event(wall_time=1e9, step=step, session_log=purge))
        for step in range(step, step + rng.randint(3, 12)):  # noqa: B020
            unwritten[path] += scalar("loss", rng.choice([rng.random(), np.nan]), step, next(clock))
            if step % 5 == 0:
                unwritten[path] += scalar("acc", rng.random(), step, next(clock))
            if seed % 2 and turn > 1:  # As `add_scalars` writes.
                (watched.logs / "lr_a").mkdir(exist_ok=True)
                append(watched.logs / "lr_a" / path.name, scalar("lr", turn, step, next(clock)))
        note = Event(wall_time=next(clock), step=step, summary=text_pb("note", f"turn {turn}"))
        data = bytearray(unwritten[path] + record(note))
        if turn and rng.random() < 0.2:
            data[rng.randrange(len(data))] ^= 4
        cut = len(data) - rng.choice([0, 0, 3, 30])
        append(path, data[:cut])
        unwritten[path] = bytes(data[cut:])
        watched.compare()


def as_csv(row):
    return ",".join(str(row.get(key, "")) for key in ("step", "split", "loss", "acc")) + "\r\n"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_text_that_grows_in_any_way_reads_as_a_fresh_import(tmp_path, kind, seed):
    rng, watched, step = random.Random(seed), Watched(tmp_path, lost_after=0), 0
    path, unwritten = watched.logs / f"metrics.{kind}", "step,split,loss,acc\r\n" * (kind == "csv")
    for turn in range(12):
        step = rng.randrange(step) if turn and rng.random() < 0.2 else step
        for step in range(step + 1, step + rng.randint(12, 20)):  # noqa: B020
            # Once a second split shows, all earlier names gain a prefix.
            row = {"step": step, "split": "val" if turn > 5 and step % 7 == 0 else "train"}
            row |= {"loss": rng.random()} | ({"acc": step / 8} if turn > 2 and step % 5 else {})
            unwritten += as_csv(row) if kind == "csv" else json.dumps(row) + "\n"
        cut = len(unwritten) - rng.choice([0, 0, 1, 4, 9])
        append(path, unwritten[:cut])
        unwritten = unwritten[cut:]
        os.utime(path, (1e9, 1e9))
        watched.compare()


LOGS = {
    "events.out.tfevents.1": (b"", lambda step, value: scalar("loss", value, step)),
    "metrics.csv": (b"step,loss\n", lambda step, value: f"{step},{value:.20f}\n".encode()),
    "metrics.jsonl": (b"", lambda step, value: f'{{"step": {step}, "loss": {value}}}\n'.encode()),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_file_that_is_cut_short_edited_or_replaced_is_read_again(tmp_path, name):
    watched, (head, line) = Watched(tmp_path), LOGS[name]
    path = watched.logs / name
    for values in [1] * 60, [1] * 40, [1] * 30 + [2] + [1] * 20, [3] * 51:
        path.write_bytes(head + b"".join(itertools.starmap(line, enumerate(values))))
        os.utime(path, (sum(values),) * 2)
        assert sl.open_run(watched.update()).series("loss").values.tolist() == values


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="counts the bytes read")
@pytest.mark.parametrize("name", LOGS)
def test_only_what_is_new_is_read_and_written(tmp_path, name):
    def traffic():
        with open("/proc/thread-self/io") as file:
            return np.array([int(file.readline().split()[1]) for _ in range(2)])

    watched, (head, line) = Watched(tmp_path), LOGS[name]
    path, count = watched.logs / name, 45_000
    path.write_bytes(head + b"".join(line(step, 1) for step in range(count)))
    folder = watched.update()
    append(path, line(count, 2))
    assert watched.update() == folder
    append(path, line(count + 1, 3))
    before = traffic()
    assert watched.copy.update(watched.source) == folder
    assert ((traffic() - before) < path.stat().st_size / 10).all()
    append(path, b"".join(line(count + 2 + i, 4) for i in range(10_000)))  # Seals the journal.
    append(path, line(count + 5, 5))
    assert watched.update() == folder
    values = sl.open_run(folder).series("loss").values.tolist()
    assert values == [1] * count + [2, 3, 4, 4, 4, 5]


def test_half_a_number_waits_for_its_end_and_a_bad_line_is_named(tmp_path):
    watched = Watched(tmp_path)
    path = watched.logs / "metrics.csv"
    append(path, "step,loss\n" + "".join(f"{step},1\n" for step in range(50)))
    for data, last in ("", 1), ("50,2", 1), ("5\n", 25):
        append(path, data)
        assert sl.open_run(watched.update()).series("loss").values[-1] == last
    append(path, "51,oops\n")
    with pytest.raises(SourceError, match="line 53"):
        watched.update()


@pytest.mark.parametrize(
    ("pause", "age", "status"), [(0, 5, "finished"), (100, 250, "running"), (100, 350, "finished")]
)
def test_a_log_runs_until_it_is_silent_for_three_of_its_pauses(tmp_path, pause, age, status):
    watched, end = Watched(tmp_path), time.time() - age
    path = watched.logs / "events.out.tfevents.1"
    path.write_bytes(b"".join(scalar("loss", 1, i, end - (4 - i) * pause) for i in range(5)))
    assert sl.open_run(watched.update()).status == status  # Although the file itself is new.
    append(path, scalar("loss", 1, 5, time.time()))
    assert sl.open_run(watched.update()).status == "running"
    append(path, scalar("loss", 1, 6, time.time()))
    os.utime(path, (end - 3600,) * 2)
    assert sl.open_run(watched.update()).status == "finished"


def test_a_writer_with_a_buffer_runs_on_between_its_flushes(tmp_path):
    """A point each second, written every 120 s. The last were written 100 s ago."""
    watched, now = Watched(tmp_path), int(time.time())
    path = watched.logs / "events.out.tfevents.1"
    for flush in now - 220, now - 100:
        append(path, b"".join(scalar("loss", 1, t, t) for t in range(flush - 119, flush + 1)))
        os.utime(path, (flush, flush))
        folder = watched.update()
    assert sl.open_run(folder).status == "running"


def test_values_without_a_step_are_numbered_as_they_arrive(tmp_path):
    watched = Watched(tmp_path)
    for name, step in ("a", 0), ("a", 0), ("b", 0), ("b", 0), ("b", 7):
        append(watched.logs / "events.out.tfevents.1", scalar(name, 1, step))
        run = sl.open_run(watched.compare())
    assert [run.series(name).steps.tolist() for name in "ab"] == [[0, 1], [0, 7]]


def test_a_line_that_is_torn_while_followed_is_damage(tmp_path):
    watched, (_, line) = Watched(tmp_path), LOGS["metrics.jsonl"]
    path = watched.logs / "metrics.jsonl"
    append(path, line(0, 1)[:9] + b"".join(line(step, 1) for step in range(50)) + line(50, 1)[:9])
    watched.compare()
    assert watched.copy.damage == ["A torn line (line 1)."]
    append(path, line(50, 2))
    folder = watched.compare()
    append(path, line(51, 2))
    assert watched.compare() == folder  # Old damage is no cause to read it all again.
    assert watched.copy.damage == ["A torn line (line 1, and 1 more)."]
