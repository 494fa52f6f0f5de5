import errno
import os
import subprocess
import sys
import threading

import pytest

from steplog import open_run
from steplog.store.format.schema import LogRecord


class Disk:
    """Stands between the journal and the OS: it can fill up mid-line, or stall."""

    def __init__(self):
        self.room = None
        self.moving = threading.Event()
        self.moving.set()
        self._write = os.write

    def write(self, descriptor, data):
        if threading.current_thread().name != "steplog-store":
            return self._write(descriptor, data)
        self.moving.wait()
        room = self.room
        if room is not None and room < len(data):
            self._write(descriptor, data[:room])
            if room:
                self.room = 0
            raise OSError(errno.ENOSPC, "No space left on device")
        return self._write(descriptor, data)


@pytest.fixture
def disk(job, monkeypatch):
    disk = Disk()
    monkeypatch.setattr(os, "write", disk.write)
    yield disk
    disk.moving.set()


def test_an_outage_is_written_when_space_returns(job, disk, tmp_path, until):
    one = job(write_retry=0.005).add([1], {"x": 1}).flush()
    disk.room = 10
    one.add([2], {"x": 2})
    until(lambda: one.writer.failing)
    written = one.add([3], {"x": 3}).writer.barrier(True)
    assert not written.is_set()
    disk.room = None
    assert written.wait(60)
    assert not one.writer.failing
    run = open_run(tmp_path)
    assert (run.series("x").values.tolist(), run.damage) == ([1, 2, 3], [])
    assert (tmp_path / "attempt-0001/journal-000001.jsonl").read_text().count("\n") == 3
    (warning,) = one.close().warnings
    assert "No space left" in warning


def test_close_gives_up_and_says_what_was_lost(job, disk):
    disk.room = 0
    one = job().add([1, 2, 3], {"x": 1})
    one.writer.add_logs([LogRecord(0.0, 3, 0, "INFO", "main", "hello")])
    waiting = one.writer.barrier(False)
    one.close()
    assert "3 rows, 1 message could not be saved" in one.warnings[-1]
    assert waiting.is_set()
    assert one.writer.failing


def test_a_stalled_disk_holds_bounded_memory_and_counts_the_rest(job, disk, tmp_path):
    disk.moving.clear()
    name = "x" * 2**22  # 16 such rows fill the 64 MiB that may wait.
    one = job(worth_sealing=2**30, journal_bytes=2**30).add(range(30), {name: 1})
    one.writer.close("finished", None)
    one.writer.join(0)
    assert "30 rows may be lost" in one.warnings[-1]
    disk.moving.set()
    one.close()
    kept = open_run(tmp_path).series(name).steps.tolist()
    assert kept == list(range(16))
    assert "14 rows could not be saved" in one.warnings[-1]
    assert sum("are dropped" in warning for warning in one.warnings) == 1


def test_a_folder_that_cannot_be_made_yet_is_made_later(job, disk, tmp_path, until):
    (tmp_path / "blocked").touch()
    one = job(tmp_path / "blocked/run").add([1], {"x": 1})
    until(lambda: one.writer.failing)
    (tmp_path / "blocked").unlink()
    one.close()
    assert open_run(tmp_path / "blocked/run").series("x").steps.tolist() == [1]


def test_a_barrier_syncs_the_journal_its_manifest_and_their_folder(job, tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    assert job().add([1], {"x": 1}).writer.barrier(True).wait(60)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= synced


def test_written_rows_outlive_a_kill_and_a_forked_child_adds_none(tmp_path):
    script = """
import os, signal, sys
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer
w = Writer(sys.argv[1], name=None, config={}, rank_count=1, append=False, warn=print)
w.add_rows(Rows.single(1, 0.0, {"x": 1}))
if os.fork() == 0:
    w.add_rows(Rows.single(2, 0.0, {"x": 2}))
    w.close("failed", None).wait()
    os._exit(0)
os.wait()
w.barrier(False).wait()
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=120).returncode == -9
    run = open_run(tmp_path)
    assert (run.series("x").steps.tolist(), run.status) == ([1], "running")
