"""Text on several real ranks."""

import os
from pathlib import Path

import pytest
from launch import ranks, script, until
from single import tuned

import steplog as sl


def test_eight_ranks_say_each_thing_once(tmp_path):
    def work(rank):
        import torch.distributed as dist

        sl.configure_logging(file=tmp_path / "log")
        log = sl.get_logger("train")
        with tuned(warning_hold=600)(tmp_path / "r", loggers=[]) as run:  # however slow the machine
            run.step()
            run.flush()
            dist.barrier()
            log.info("hello from %d", rank)
            log.warning("everywhere")
            if rank in (2, 3, 6):
                log.warning("some")
            if rank == 5:
                log.error("mine alone")

    outcomes = ranks(8, work)
    expected = [
        "ERROR [rank 5] train: mine alone",
        "INFO train: hello from 0",
        "WARNING [ranks 0-7] train: everywhere",
        "WARNING [ranks 2-3, 6] train: some",
    ]

    def said(text, skip):
        return sorted(" ".join(line.split()[skip:]) for line in text.splitlines())

    assert said("".join(each.stdout + each.stderr for each in outcomes), 1) == expected
    assert "mine alone" in outcomes[5].stderr
    assert said((tmp_path / "log").read_text(), 2) == expected
    run = sl.open_run(tmp_path / "r")
    assert len(run.logs()) == 4
    assert {record.message for record in run.logs(rank=6)} == {"everywhere", "some"}
    assert {record.message for record in run.logs(rank=5)} == {"everywhere", "mine alone"}
    assert {record.step for record in run.logs()} == {1}
    assert os.listdir(tmp_path / "r") == ["attempt-0001"]


def test_a_rank_prints_its_own_warnings_with_no_run_or_no_rank_0(tmp_path):
    def work(rank):
        sl.configure_logging(file=tmp_path / "log")
        log = sl.get_logger("train")
        log.warning("no run")
        if rank:
            with pytest.raises(KeyError), sl.Run(tmp_path / "r", loggers=[]):  # noqa: PT012
                log.warning("unanswered")
                until(lambda: "unanswered" in (tmp_path / "log").read_text())
                log.warning("last")
                raise KeyError("gone")
            (tmp_path / "done").touch()
        until((tmp_path / "done").exists)

    first, second = ranks(2, work)
    assert [line[9:] for line in first.stdout.splitlines()] == ["WARNING [rank 0] train: no run"]
    assert [line[9:] for line in second.stdout.splitlines()] == [
        f"WARNING [rank 1] train: {text}" for text in ("no run", "unanswered", "last")
    ]
    run = sl.open_run(tmp_path / "r")
    assert (run.status, run.names(), run.config) == ("failed", [], {})
    assert run.error.endswith("KeyError: 'gone'")
    assert [record.message for record in run.logs(rank=1)] == ["unanswered", "last", run.error]


def test_an_uncaught_exception_has_its_rank_without_a_process_group(tmp_path):
    source = "import steplog as sl\nrun = sl.Run('r', loggers=[])\nraise KeyError('alone')"
    done = script(source, cwd=tmp_path, env={"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 3})
    assert done.stderr.splitlines().count("[rank3]: KeyError: 'alone'") == 1
    assert [record.rank for record in sl.open_run(tmp_path / "r").logs("ERROR")] == [3]


SCRIPT = """
import os, signal, sys, time, steplog as sl
from pathlib import Path
frozen = sys.argv[1] == "frozen"
if not frozen:
    sl.configure_logging(file="log")
sl.initialize_distributed_training()
with sl.Run(loggers=[]) as run:
    run.step()
    run.flush()
    if sl.get_rank() == 0:
        Path("pid.tmp").write_text(str(os.getpid()))
        os.rename("pid.tmp", "pid")
        time.sleep(100)
    while not os.path.exists("pid"):
        time.sleep(0.01)
    if frozen:
        os.kill(int(Path("pid").read_text()), signal.SIGSTOP)
        import atexit
        atexit.register(os.kill, int(Path("pid").read_text()), signal.SIGKILL)
    else:
        sl.get_logger("train").error("bad shard")
    raise OSError("shard " + "17")
"""


@pytest.mark.parametrize("rank_0", ["busy", "frozen"])
def test_torchrun_keeps_the_exception_of_one_rank(rank_0, tmp_path):
    done = script(SCRIPT, rank_0, nproc=2, cwd=tmp_path, env={"STEPLOG_DIR": tmp_path / "runs"})
    assert done.returncode == 1
    printed = [line for line in done.stderr.splitlines() if "shard 17" in line]
    assert printed == ["[rank1]: OSError: shard 17"]
    (folder,) = (tmp_path / "runs").iterdir()
    run = sl.open_run(folder)
    assert run.error.endswith("OSError: shard 17")
    logged = [] if rank_0 == "frozen" else ["bad shard"]
    assert [record.message for record in run.logs("ERROR", rank=1)] == [*logged, run.error]
    by_rank_0 = "".join(map(Path.read_text, folder.glob("attempt-*/log-*")))
    assert ("shard 17" in by_rank_0) == (rank_0 == "busy")
    if rank_0 == "busy":
        file = (tmp_path / "log").read_text()
        assert (file.count("[rank 1] train: bad shard"), file.count("shard 17")) == (1, 1)


def test_an_old_or_damaged_crash_file_does_not_speak_for_a_new_attempt(tmp_path):
    def work(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            run.step()
            if rank:
                raise KeyError("first attempt")

    ranks(2, work, check=False)
    assert len(list(tmp_path.glob("crash-0001-*.json"))) == 1
    (tmp_path / "crash-0002-00.json").write_text("{")
    with sl.Run(tmp_path, loggers=[]) as run:
        run.flush()  # The new attempt's manifest is on disk.
        with pytest.warns(RuntimeWarning, match="damaged"):
            assert sl.open_run(tmp_path).error is None
