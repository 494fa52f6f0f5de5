import atexit
import os
import signal
import sys
import threading

import launch
import pytest


def doubled(number):
    return 2 * number


def test_ranks_share_a_group_and_return_values_and_output():
    def work(rank, base):
        import torch

        total = torch.tensor(base + doubled(rank))
        torch.distributed.all_reduce(total)
        atexit.register(print, "bye", rank)
        return total.item(), "steplog" in sys.modules

    outcomes = launch.ranks(3, work, 10)
    assert [o.value for o in outcomes] == [(10 + 12 + 14, False)] * 3
    assert [o.stdout for o in outcomes] == ["bye 0\n", "bye 1\n", "bye 2\n"]
    assert [o.stderr for o in outcomes] == [""] * 3


def test_each_way_of_dying_shows_in_the_exit_code():
    def work(rank):
        sys.excepthook = lambda kind, error, trace: print("hooked", error)
        if rank == 0:
            raise RuntimeError("boom")
        if rank == 1:
            os._exit(7)
        signal.raise_signal(signal.SIGTERM)

    outcomes = launch.ranks(3, work, check=False, init=False)
    assert [o.exitcode for o in outcomes] == [1, 7, -signal.SIGTERM]
    assert outcomes[0].stdout == "hooked boom\n"


def test_a_failing_rank_fails_the_test_with_its_output():
    with pytest.raises(AssertionError, match=r"(?s)rank 1, exit code 1.*ZeroDivisionError"):
        launch.ranks(2, lambda rank: 1 / (rank - 1))


def test_a_hang_times_out_and_the_next_launch_works():
    with pytest.raises(AssertionError, match="timed out"):
        launch.ranks(1, lambda rank: threading.Event().wait(), timeout=0.2, check=False)
    assert launch.ranks(1, doubled)[0].value == 0
