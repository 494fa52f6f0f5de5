import gc
import math
import os
import threading

import numpy as np
import pytest
import torch
from compat.stored_points import points
from matplotlib.figure import Figure

import steplog as sl
from steplog.compat import SummaryWriter, means, wandb


def write(steps, value, **options):
    with SummaryWriter("r", **options) as writer:
        writer.add_text("header", "settings")
        for step in steps:
            writer.add_scalar("loss", value, step)


def test_a_value_joins_its_mean_also_after_that_was_stored():
    writer = SummaryWriter("r")
    for values in ([1], [2, 6], [math.nan]):
        for value in values:
            writer.add_scalar("return", value, 8)
            writer.add_scalar("return", 0, 9)
        writer.flush()
        if values == [2, 6]:
            series = sl.open_run("r").series("return")
            assert (series.values[0], series.low[0], series.high[0]) == (3, 1, 6)
    series = sl.open_run("r").series("return")
    assert np.isnan([series.values[0], series.high[0]]).all()
    assert series.low[0] == 1


def test_old_steps_are_forgotten_with_a_warning_but_no_names_newest():
    said = []
    tallies = means.StepMeans(lambda cause, message: said.append(message))
    tallies.add("rare", 0, 1.0)
    last = 2 * means.GENERATION + 5
    for step in range(last):
        tallies.add("loss", step, 1.0)
    assert tallies.add("rare", 0, 2.0).total == 3
    assert tallies.add("loss", last - means.GENERATION, 2.0).total == 3
    assert not said
    assert tallies.add("loss", 0, 2.0).total == 2
    assert "replaces it" in said[0]


def test_threads_lose_no_value():
    def count(thread):
        for step in range(500):
            writer.add_scalar("shared", thread, step)

    with SummaryWriter("r") as writer:
        threads = [threading.Thread(target=count, args=[each]) for each in (0, 1, 2, 9)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    assert points("r") == {"shared": dict.fromkeys(range(500), 3)}


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (range(2), {}, [2, 2]),
        (range(5, 7), {}, [1, 1, 1, 1, 1, 2, 2]),
        (range(2, 4), {}, [1, 1, 2, 2, 1]),
        (range(2, 4), {"purge_step": 2}, [1, 1, 2, 2]),
        (range(1), {"purge_step": 0}, [2]),
    ],
)
def test_a_second_writer_reruns_goes_on_or_purges(steps, options, expected):
    write(range(5), 1)
    write(steps, 2, **options)
    assert points("r")["loss"] == dict(enumerate(expected))
    assert sl.open_run("r").status == "finished"


def test_a_writer_made_again_without_closing_makes_no_mean_of_two_experiments():
    for value in (1, 3):
        writer = SummaryWriter("r")
        for step in range(3):
            writer.add_scalar("loss", value, step)
    writer.close()
    assert points("r") == {"loss": {0: 3, 1: 3, 2: 3}}


def test_several_writers_are_open_at_once():
    first, second, other = SummaryWriter("r"), SummaryWriter("r"), SummaryWriter("r/val")
    for step in range(2):
        first.add_scalar("a", 1, step)
        second.add_scalars("b", {"x": 2, "y": 3}, step)
        other.add_scalar("a", 4, step)
        first.close()
    for writer in (second, other):
        writer.close()
    assert points("r") == {name: {0: n, 1: n} for name, n in [("a", 1), ("b/x", 2), ("b/y", 3)]}
    assert points("r/val") == {"a": {0: 4, 1: 4}}


def test_closing_at_every_step_makes_few_attempts():
    writer = SummaryWriter("r")
    for step in range(30):
        writer.add_scalar("loss", step, step)
        writer.close()
    assert points("r") == {"loss": {step: step for step in range(30)}}
    assert len(sl.open_run("r").attempts) == 11


def test_a_dropped_writers_run_ends_when_the_next_one_writes():
    for trial in "ab":
        writer = SummaryWriter(trial)
        gc.collect()
        writer.add_scalar("loss", 1, 0)
    writer.flush()
    assert [sl.open_run(trial).status for trial in "ab"] == ["finished", "running"]


def test_hyperparameters_are_the_config_and_their_metrics_leave_curves_alone(caplog):
    with SummaryWriter("r") as writer:
        writer.add_scalar("acc", 0.5, 0)
        writer.add_hparams({"lr": torch.tensor(0.25), "opt": "sgd"}, {"acc": 0.9, "hp/loss": 2})
        assert not caplog.text
        writer.add_hparams({"opt": "adam"}, {})
    assert sl.open_run("r").config == {"lr": 0.25, "opt": "adam"}
    assert points("r") == {"acc": {0: 0.5}, "summary/acc": {0: 0.9}, "hp/loss": {0: 2}}
    assert "called again with other values" in caplog.text


def test_figures_videos_boxes_and_large_or_diverged_histograms():
    frames = torch.zeros(3, 2, 3, 4, 5)
    frames[2, 1, 0] = 1
    large = torch.arange(2**18 + 1.0)
    with SummaryWriter("r") as writer:
        writer.add_figure("figure", Figure((2, 1), dpi=20))
        writer.add_figure("figures", [Figure((1, 1), dpi=20)] * 2)
        writer.add_video("video", frames, fps=5)
        box = torch.tensor([[4, 4, 30, 30]])
        writer.add_image_with_boxes("boxes", torch.zeros(3, 40, 40), box, labels="a")
        writer.add_histogram("tensor", large)
        writer.add_histogram("array", large.numpy())
        writer.add_histogram("diverged", torch.tensor([1e30, math.nan, 2], dtype=torch.bfloat16))
    stored = {name: series[0] for name, series in points("r").items()}
    assert (stored["figure"].width, len(stored["figures"])) == (40, 2)
    film = stored["video"].to_numpy()
    assert (film.shape, film[1, 0, 10].tolist(), film.sum()) == ((2, 4, 15, 3), [255, 0, 0], 5100)
    assert stored["boxes"].to_numpy()[30, 20].tolist() == [255, 0, 0]
    for each in (stored["tensor"], stored["array"]):
        assert (each.count, each.max, each.mean) == (2**18 + 1, 2**18, 2**17)
    assert (stored["diverged"].count, stored["diverged"].nonfinite) == (2, 1)


def test_what_cannot_be_stored_warns_once_and_the_rest_is_kept(caplog):
    with SummaryWriter("r") as writer:
        for step in range(2):
            writer.add_graph(torch.nn.Linear(1, 1), torch.ones(1))
            writer.add_scalar("x" * 2000, 1, step)
            writer.add_scalar("weights", 1, step)
            writer.add_histogram("weights", np.ones(3), step)
            writer.add_text("text", str(step))
    assert list(points("r")) == ["weights", "weights/histogram", "text"]
    for words in ("add_graph", "1,024 characters", "another kind", "twice at step 0"):
        assert caplog.text.count(words) == 1, words


def test_what_torch_refuses_raises_at_the_call():
    with SummaryWriter("r") as writer:
        with pytest.raises(TypeError, match=r'add_scalar\("loss"\): expected a scalar'):
            writer.add_scalar("loss", torch.ones(3))
        with pytest.raises(ValueError, match=r"dataformats is 'CHW'.*shape \(3, 3\)"):
            writer.add_image("picture", torch.ones(3, 3))


def test_the_default_folder_is_torchs_and_a_url_is_a_mirror(monkeypatch):
    monkeypatch.setenv("STEPLOG_DIR", "root")
    with SummaryWriter(comment="_lr") as writer:
        assert os.path.isdir(writer.get_logdir())
    assert writer.log_dir.startswith("root/")
    assert writer.log_dir.endswith("_lr")
    with SummaryWriter(f"file://{os.getcwd()}/far") as writer:
        writer.add_scalar("loss", 1, 2)
    assert points("far") == {"loss": {2: 1}}


@pytest.mark.parametrize("is_native_first", [True, False])
def test_a_native_run_and_the_drop_ins_leave_each_other_alone(is_native_first):
    native = is_native_first and sl.Run("native", loggers=[])
    theirs, writer = wandb.init(), SummaryWriter("r")
    native = native or sl.Run("native", loggers=[])
    guest = SummaryWriter(native.model_dir)
    for step in range(2):
        sl.log_averaged("own", step)
        native.step()
        wandb.log({"theirs": step})
        writer.add_scalar("written", step, step)
        guest.add_scalar("guest", step, step)
    for close in (guest.close, writer.close, wandb.finish, native.close):
        close()
    assert points("native") == {"own": {1: 0, 2: 1}, "guest": {0: 0, 1: 1}}
    assert (list(points(theirs.dir)), list(points("r"))) == (["theirs"], ["written"])


def test_with_sync_tensorboard_the_wandb_run_gets_the_writers_points():
    early = SummaryWriter("logs/train")
    with wandb.init(config={"lr": 1}, sync_tensorboard=True) as run:
        inside, val = SummaryWriter(run.dir), SummaryWriter("logs/val")
        for value in (1, 3):
            early.add_scalar("return", value, 512)
        val.add_scalar("return", 7, 512)
        inside.add_scalar("inside", 5, 1024)
        inside.close()
        wandb.log({"own": 1})
    early.add_scalar("return", 9, 600)
    early.close()
    expected = {"return": {512: 2}, "val/return": {512: 7}, "inside": {1024: 5}, "own": {0: 1}}
    assert (points(run.dir), sl.open_run(run.dir).attempts) == (expected, [1])
    assert points("logs/train") == {"return": {512: 2, 600: 9}}
