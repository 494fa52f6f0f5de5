"""Whole scripts, with neither library installed: how they end, and on several ranks."""

import signal
import sys

import launch
import pytest
from compat.stored_points import points
from single import python

import steplog as sl
from steplog.compat import SummaryWriter, wandb

SCRIPT = """
import os, sys
sys.modules.update(wandb=None, tensorboard=None, torch=None)
from steplog.compat import SummaryWriter, wandb

wandb.init(id="a")
writer = SummaryWriter("runs/board")
for step in range(3):
    writer.add_scalar("loss", step, step)
    wandb.log({"loss": step}, step=step)
"""
FORKS = """
if not (child := os.fork()):
    wandb.log({"child": 1})
    writer.add_scalar("child", 1, 0)
    sys.exit()
os.waitpid(child, 0)
"""


@pytest.mark.parametrize(
    ("ending", "code", "status", "words"),
    [
        ("try:\n  sys.exit(1)\nexcept SystemExit as e:\n  e.code", 0, "finished", ""),
        ('sys.exit("diverged")', 1, "failed", "\nSystemExit: diverged"),
        ("try:\n  1 / 0\nexcept Exception:\n  exit(3)", 3, "failed", "ZeroDivisionError"),
        ("1 / 0", 1, "failed", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 15); os.read(os.pipe()[0], 1)", -signal.SIGTERM, "interrupted", ""),
    ],
)
def test_runs_that_are_never_closed_keep_all_and_say_how_they_ended(ending, code, status, words):
    python(SCRIPT + ending, ".", code)
    for folder in ("runs/board", "runs/uncategorized/a"):
        assert points(folder) == {"loss": {0: 0, 1: 1, 2: 2}}
        assert sl.open_run(folder).status == status
        assert words in (sl.open_run(folder).error or "")


def test_a_forked_child_adds_to_a_writer_and_is_told_of_attach_by_wandb():
    assert "steplog.attach" in python(SCRIPT + FORKS, ".").stderr
    assert set(points("runs/board")) == {"loss", "child"}
    assert {run.status for run in sl.list_runs("runs")} == {"finished"}


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError(), "failed"), (SystemExit(2), "failed"), (KeyboardInterrupt(), "interrupted")],
)
def test_closing_in_a_finally_block_knows_of_the_exception(error, status):
    def train():
        try:
            raise error
        finally:
            writer.close()
            wandb.finish()

    real_exit, run, writer = sys.exit, wandb.init(), SummaryWriter("r")
    with pytest.raises(type(error)):
        train()
    assert [sl.open_run(folder).status for folder in (run.dir, "r")] == [status] * 2
    assert sys.exit is real_exit


def test_an_exception_from_before_the_run_is_not_its_failure():
    try:
        raise FileNotFoundError("no checkpoint")
    except FileNotFoundError:
        run = wandb.init()
        wandb.finish()
    assert sl.open_run(run.dir).status == "finished"


def on_ranks(rank):
    import torch.distributed as dist

    from steplog.compat import SummaryWriter, wandb

    first_only, shared = SummaryWriter("first"), SummaryWriter("shared")
    if rank == 0:
        with wandb.init(id="first"):
            wandb.log({"rank": rank})
        first_only.add_scalar("rank", rank, 0)
        shared.flush()
    dist.barrier()
    with wandb.init(project="all"), sl.Run("native", loggers=[]) as native:
        wandb.log({"rank": rank})
        shared.add_scalar(f"rank {rank}", rank, 0)
        sl.log_averaged("rank", rank)
        native.step()


def test_one_rank_or_all_may_call_and_a_native_run_still_merges_them():
    outcomes = launch.ranks(2, on_ranks)
    assert points("runs/uncategorized/first") == points("first") == {"rank": {0: 0}}
    assert sl.open_run("first").attempts == [1]
    assert sorted(points(run.path)["rank"][0] for run in sl.list_runs("runs/all")) == [0, 1]
    assert points("shared") == {"rank 0": {0: 0}, "rank 1": {0: 1}}
    assert points("native") == {"rank": {1: 0.5}}
    assert "Writers do not merge ranks" in outcomes[1].stderr
