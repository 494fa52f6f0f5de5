"""Full, unwritable and stalled disks, and what `flush` promises."""

import contextlib
import os
import re
import resource
import subprocess
import threading

import pytest
from launch import ranks, stored, until
from single import start

import steplog as sl


def train(run, steps):
    for _ in range(steps):
        sl.log_averaged("loss", run.global_step + 1)
        run.step()


def counted(steps):
    return {"loss": {step: step for step in range(1, steps + 1)}}


def heard():
    """Collect the warnings in memory: under a size limit, stderr's file is full too."""
    import logging

    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("steplog").addHandler(handler)
    return messages


@contextlib.contextmanager
def size_limit(disk):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def no_space(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        for _ in range(2**11):
            filler.write(bytes(4096))
    yield
    (disk / "filler").unlink()


@pytest.fixture(params=[size_limit, no_space])
def outage(request, tmp_path):
    mounted = request.param is no_space
    mount = f"mount -t tmpfs -o size=4m tmpfs '{tmp_path}'"
    if mounted and subprocess.run(mount, shell=True, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield request.param
    if mounted:
        subprocess.run(["umount", "-l", tmp_path], check=True)


def test_an_outage_warns_once_fails_flush_and_is_written_afterwards(tmp_path, outage):
    def main(rank):
        warnings = heard()
        with sl.Run(tmp_path / "run", loggers=[], timeout=2) as run:
            train(run, 10)
            until(lambda: stored(tmp_path / "run") == counted(10))
            with outage(tmp_path):
                train(run, 2000)
                with pytest.raises(TimeoutError, match="disk"):
                    run.flush()
                assert run.state_dict()["step"] == 2010
            until(lambda: stored(tmp_path / "run") == counted(2010))
        return warnings

    (warning,) = ranks(1, main)[0].value
    assert "Cannot write" in warning
    assert sl.open_run(tmp_path / "run").status == "finished"


def last_warning_of_closing_in(outage, disk, log):
    """Store 10 steps, then call `log(run)` and close while the disk is full."""

    def main(rank):
        warnings = heard()
        run = start(disk / "run")
        train(run, 10)
        run.flush()
        with outage(disk):
            log(run)
            run.close()
        with pytest.raises(RuntimeError, match="could not be saved"):
            run.flush()
        return warnings

    return ranks(1, main)[0].value[-1]


def test_close_counts_what_a_full_disk_did_not_take(tmp_path, outage):
    def log(run):
        # The first row is more than the journal's last block has room for.
        sl.log_dict({f"layer {index}": index for index in range(5000)})
        train(run, 2000)

    assert "2,000 rows" in last_warning_of_closing_in(outage, tmp_path, log)
    assert stored(tmp_path / "run") == counted(10)


def test_rows_that_a_full_disk_still_takes_are_whole_and_the_rest_counted(tmp_path, outage):
    warning = last_warning_of_closing_in(outage, tmp_path, lambda run: train(run, 2000))
    unsaved = re.search(r"([\d,]+) rows", warning)[1]
    points = stored(tmp_path / "run")
    assert points == counted(max(10, len(points["loss"])))
    # The journal's last block still takes some rows. A write that half fits counts as unsaved.
    assert 1800 < 2010 - len(points["loss"]) <= int(unsaved.replace(",", "")) <= 2000


def test_an_unwritable_folder_is_written_once_it_allows_it(tmp_path):
    def main(rank):
        warnings = heard()
        (tmp_path / "gate").mkdir()
        run = start(tmp_path / "gate" / "run")
        run.flush()
        # Permissions do not bind root, but a file in the folder's place does.
        (tmp_path / "gate").rename(tmp_path / "away")
        (tmp_path / "gate").touch()
        train(run, 100)
        until(lambda: warnings)
        train(run, 100)
        (tmp_path / "gate").unlink()
        (tmp_path / "away").rename(tmp_path / "gate")
        run.close()
        return warnings

    assert len(ranks(1, main)[0].value) == 1
    assert stored(tmp_path / "gate" / "run") == counted(200)


@contextlib.contextmanager
def stall(monkeypatch):
    """Hold up every write to a file. Yields an event that is set when one is waiting."""
    waiting, over, write = threading.Event(), threading.Event(), os.write

    def slow(*args):
        waiting.set()
        over.wait()
        return write(*args)

    monkeypatch.setattr(os, "write", slow)
    try:
        yield waiting
    finally:
        over.set()


def test_steps_and_merging_go_on_while_the_disk_stalls(tmp_path, monkeypatch):
    with start(tmp_path) as run, stall(monkeypatch) as waiting:
        train(run, 1)
        assert waiting.wait(60)
        train(run, 4999)
        assert run.compute() == {"loss": 5000}
    assert stored(tmp_path) == counted(5000)


def test_a_long_outage_holds_bounded_memory_and_flush_owns_up(tmp_path, monkeypatch, caplog):
    with start(tmp_path, {"queued_rows": 10_000}) as run:
        with stall(monkeypatch):
            for _ in range(20):
                train(run, 100)
                run.compute()
        with pytest.raises(RuntimeError, match="could not be saved") as raised:
            run.flush()
        kept = len(stored(tmp_path)["loss"])
        assert 0 < kept < 500
        assert f"{2000 - kept:,} of the rows" in str(raised.value)
        train(run, 1)
        run.flush()
        assert stored(tmp_path)["loss"][2001] == 2001
    assert caplog.text.count("are dropped") == 1


@pytest.mark.parametrize("rewind", [False, True])
def test_flush_returns_after_the_rows_are_synced(tmp_path, monkeypatch, rewind):
    synced, fsync = {}, os.fsync

    def spy(descriptor):
        before = os.fstat(descriptor)
        fsync(descriptor)
        synced[before.st_ino] = before.st_size

    monkeypatch.setattr(os, "fsync", spy)
    with start(tmp_path) as run:
        train(run, 50)
        if rewind:
            run.rewind(50)
        train(run, 50)
        run.flush()
        seen = dict(synced)
        newest = max(tmp_path.rglob("journal*.jsonl"))
        assert seen[newest.stat().st_ino] == newest.stat().st_size
        assert all(folder.stat().st_ino in seen for folder in tmp_path.glob("attempt-*"))
        assert stored(tmp_path) == counted(100)


def test_each_rank_hears_of_dropped_rows_at_its_next_flush(tmp_path):
    def main(rank):
        import torch.distributed as dist

        with start(tmp_path, {"queued_rows": 0}) as run:
            train(run, 3)
            for turn in range(2):
                if rank == turn:
                    with pytest.raises(RuntimeError, match="3 of the rows"):
                        run.flush()
                    run.flush()
                dist.barrier()

    ranks(2, main)
