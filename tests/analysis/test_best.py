"""Which way is best."""

import math
from collections import Counter

import pytest

import steplog as sl
from steplog.analysis.best import Goal, best_of, direction_of, goals, results, searched

DIRECTIONS = {
    "max": "val/acc_norm sentiment_acc top1 val/top_5 mAP mIoU rougeL valAccuracy macro_f1 acc@1 "
    "episode_rewards exact_match loss/acc",
    "min": "val/cross_entropy CrossEntropy kl approx_kl mape trainLoss loss2 reward_loss "
    "top1_error fid_score loss/aux",
    "last": "lr grad_norm entropy step_time top_p tokens accumulation lossless power f16_overflow",
}


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_whole_words_tell_the_direction(direction):
    names = DIRECTIONS[direction].split()
    assert {name: direction_of(name) for name in names} == dict.fromkeys(names, direction)


def test_an_ending_overrides_the_direction_unless_it_is_part_of_the_name():
    names = Counter(["val/loss", "margin", "lag:max", "max"])
    assert goals(["val/*:max", "margin:min", "lag:max", "max"], names) == [
        ("val/loss", "max"),
        ("margin", "min"),
        ("lag:max", "last"),
        ("max", "last"),
    ]


def test_the_default_is_a_held_out_series_that_tells_a_direction():
    assert goals([], Counter({"lr": 3, "train/loss": 3, "val/kl": 2})) == [("val/kl", "min")]
    assert goals([], Counter(["lr"])) == []


def test_what_is_not_finite_is_never_best(tmp_path):
    with sl.Run(tmp_path, loggers=[], health=False) as run:
        for step, value in enumerate([2, -math.inf, 1, math.nan, 3, math.inf]):
            run.write({"y": value}, step)
    found = {d: best_of(sl.open_run(tmp_path), Goal("y", d))[:2] for d in ("min", "max", "last")}
    assert found == {"min": (1, 2), "max": (3, 4), "last": (math.inf, 5)}


def test_the_results_hold_each_prefix_and_nothing_per_layer():
    layers = [f"layers/{i}/{part}" for i in range(300) for part in ("grad_norm", "quant_error")]
    losses = [f"train/loss_{part}" for part in ("ce", "aux", "z", "kl")]
    tasks = [f"eval/{task}/acc" for task in "abcdefgh"]
    names = Counter([*layers, "system/errors", "lr", *losses, "train/loss", *tasks, "val/loss"])
    assert results(names, 3) == ["train/loss", "eval/a/acc", "val/loss"]
    assert results(names, 99) == [*losses, "train/loss", *tasks, "val/loss"]
    assert "val_loss" in results(Counter(["loss", "loss_a", "loss_b", "loss_c", "val_loss"]), 2)
    assert results(Counter([*layers, "system/cpu", "margin"]), 3) == ["margin"]
    assert results(Counter(layers), 2) == layers[:2]


def test_each_part_of_a_pattern_may_end_with_a_direction():
    names = ["val/loss", "val/acc", "margin", "lag:max", "f(x"]
    found = searched("ACC:min|loss|mar.*:max|lag:max", names)
    assert found == [
        ("val/loss", "min"),
        ("val/acc", "min"),
        ("margin", "max"),
        ("lag:max", "last"),
    ]
    assert searched("f(x:min", names) == [("f(x", "min")]
