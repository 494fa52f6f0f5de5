"""Names that turn NaN in one step are reported in the order logged."""

import math
import time

import launch
import pytest
import torch
from single import start

import steplog as sl

LAYERS = ["embed", "mix", "attend", "norm", "feed", "head"]


def names(folder):
    return [event.name for event in sl.open_run(folder).events()]


@pytest.mark.parametrize("log_every", [1, 4])
def test_the_order_is_that_of_the_step_and_not_of_first_use(tmp_path, caplog, log_every):
    with start(tmp_path, log_every=log_every) as run:
        sl.log_averaged("loss", 1.0, priority=200)
        run.step()
        for layer in LAYERS:
            sl.log_max(layer, torch.tensor(math.nan) if layer == "mix" else math.nan)
        sl.log_averaged("loss", math.nan)
        run.step()
    assert names(tmp_path) == [*LAYERS, "loss"]
    (message,) = caplog.messages
    assert '"embed" first became NaN at step 2 on rank 0. 6 more names followed' in message


def test_written_values_keep_their_order(tmp_path):
    with start(tmp_path) as run:
        run.write(dict.fromkeys(LAYERS, math.nan))
    assert names(tmp_path) == LAYERS


def test_the_earliest_name_of_any_rank_comes_first_also_in_a_group(tmp_path):
    def forward(broken):
        for layer in LAYERS:
            sl.log_max(layer, math.nan if layer in broken else 1.0)

    def job(rank):
        with start(tmp_path, log_every=3) as run:
            forward([LAYERS[4:], LAYERS[3:4], LAYERS[1:3] + LAYERS[5:]][rank])
            run.step()
            run.flush()
            with sl.group("val"):
                time.sleep(0.3 * rank)  # The rank with the cause leaves last.
                forward(LAYERS[4 - rank :])

    outcomes = launch.ranks(3, job)
    assert names(tmp_path) == LAYERS[1:] + [f"val/{layer}" for layer in LAYERS[2:]]
    assert '"mix" first became NaN at step 1 on rank 2. 4 more names' in outcomes[0].stderr
    assert '"val/attend" first became NaN at step 1 on rank 2. 3 more' in outcomes[0].stderr


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_nan_is_abandoned_by_a_rollback_and_a_later_one_is_reported(tmp_path, world_size):
    def job(rank):
        with start(tmp_path) as run:
            for bad, last in [(3, 3), (5, 6)]:
                while (step := run.global_step + 1) <= last:
                    sl.log_averaged("loss", math.nan if step >= bad else 1.0)
                    run.step()
                if bad == 3:
                    time.sleep(0.3 * rank)  # Rank 0 meets the second NaN before rank 1 goes back.
                    run.rewind(2)

    launch.ranks(world_size, job)
    events = [(each.step, each.abandoned, each.ranks) for each in sl.open_run(tmp_path).events()]
    assert events == [(3, True, tuple(range(world_size))), (5, False, tuple(range(world_size)))]
