"""A guessed restart hides only what a series has itself gone back over, and really happened."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

import steplog as sl
from steplog.importers import convert, find_sources
from steplog.importers.points import POINT, SourcePoints
from steplog.importers.restarts import split


def imported(path):
    (source,) = find_sources(path)
    return sl.open_run(convert(source, path.parent / "run").dest)


def from_rows(tmp_path, rows):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return imported(tmp_path / "a.jsonl")


def shown(run, name, **options):
    series = run.series(name, **options)
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def by_batch(writer, epochs, value=0, batches=6):
    for epoch in epochs:
        for batch in range(batches):
            writer.add_scalar("loss", value + epoch * batches + batch, batch)
            writer.add_scalar("lr", 1, batch)
        writer.add_scalar("accuracy", value + epoch, epoch)


@pytest.mark.parametrize("epochs", [2, 10])
def test_a_loss_at_the_batchs_index_restarts_nothing(tmp_path, epochs):
    with SummaryWriter(tmp_path / "tb") as writer:
        by_batch(writer, range(epochs))
    run = imported(tmp_path / "tb")
    assert run.attempts == [1]
    assert shown(run, "accuracy") == {epoch: epoch for epoch in range(epochs)}
    assert shown(run, "loss") == {step: step for step in range(6 * epochs)}


def test_epochs_are_no_restarts_though_nothing_else_is_logged(tmp_path):
    with SummaryWriter(tmp_path / "tb") as writer:
        for step in range(17):
            writer.add_scalar("loss", step, step % 5)
    run = imported(tmp_path / "tb")
    assert (run.attempts, shown(run, "loss")) == ([1], {step: step for step in range(17)})


def test_a_second_job_that_logs_by_batch_replaces_the_first(tmp_path):
    for epochs, value in [(5, 0), (3, 100)]:
        with SummaryWriter(tmp_path / "tb") as writer:
            by_batch(writer, range(epochs), value)
    run = imported(tmp_path / "tb")
    assert run.attempts == [1, 2]
    assert shown(run, "accuracy") == {0: 100, 1: 101, 2: 102}
    assert shown(run, "loss") == {step: 100 + step for step in range(18)}
    assert shown(run, "loss", attempt=1) == {step: step for step in range(30)}


@pytest.mark.parametrize("purge", [None, 12])
def test_only_a_declared_restart_hides_a_series_that_never_went_back(tmp_path, purge):
    for job, steps in enumerate([range(20), range(12, 16)]):
        with SummaryWriter(tmp_path / "tb", purge_step=purge if job else None) as writer:
            writer.add_scalar("val", job, 0)
            for step in steps:
                writer.add_scalar("loss", job, step)
                if step % 5 == 0:
                    writer.add_scalar("val", job, step)
            if not job:
                writer.add_scalar("test", 7, 19)
                writer.add_image("sample", np.ones((3, 2, 2)), 19)
    run = imported(tmp_path / "tb")
    assert run.attempts == [1, 2]
    assert list(shown(run, "loss").values()) == [0] * 12 + [1] * 4
    assert shown(run, "val") == {0: 1, 5: 0, 10: 0, 15: 1}
    if purge:
        assert "test" not in run.names()
    else:
        assert shown(run, "test") == {19: 7}
        assert run.series("sample").values[0].to_numpy().shape == (2, 2, 3)


def test_an_evaluation_that_is_run_again_keeps_its_steps(tmp_path):
    with SummaryWriter(tmp_path / "tb") as writer:
        for step in range(9):
            writer.add_scalar("loss", 1, step)
            if step % 2 == 0:
                writer.add_scalar("val", 1, step)
    with SummaryWriter(tmp_path / "tb") as writer:
        for step in (0, 2, 4):
            writer.add_scalar("val", 2, step)
    run = imported(tmp_path / "tb")
    assert (run.attempts, shown(run, "val")) == ([1], {0: 2, 2: 2, 4: 2, 6: 1, 8: 1})


def test_ranks_that_write_at_once_are_one_attempt(tmp_path):
    with SummaryWriter(tmp_path / "tb") as first, SummaryWriter(tmp_path / "tb") as second:
        for step in range(5):
            first.add_scalar("loss", 1, step, walltime=step)
            second.add_scalar("loss", 1, step, walltime=step)
    run = imported(tmp_path / "tb")
    assert (run.attempts, list(shown(run, "loss"))) == ([1], [0, 1, 2, 3, 4])


def mmengine(epochs, every, per_epoch):
    for epoch in epochs:
        for step in range((epoch - 1) * per_epoch + every, epoch * per_epoch + 1, every):
            yield {"seconds": 1, "loss": step, "epoch": epoch, "iter": step, "step": step}
        yield {"accuracy/top1": epoch, "seconds": 2, "step": epoch}


@pytest.mark.parametrize(("every", "per_epoch"), [(10, 50), (1, 3), (5, 5), (1, 1)])
@pytest.mark.parametrize("epochs", [1, 2, 3, 25])
def test_validation_rows_that_carry_the_epoch_as_step_hide_nothing(
    tmp_path, epochs, every, per_epoch
):
    run = from_rows(tmp_path, mmengine(range(1, epochs + 1), every, per_epoch))
    assert run.attempts == [1]
    assert shown(run, "loss") == {s: s for s in range(every, epochs * per_epoch + 1, every)}
    assert shown(run, "accuracy/top1") == {epoch: epoch for epoch in range(1, epochs + 1)}


def test_a_resume_is_found_among_such_rows(tmp_path):
    run = from_rows(tmp_path, [*mmengine([1, 2, 3, 4], 10, 50), *mmengine([3], 10, 50)])
    assert run.attempts == [1, 2]
    assert list(shown(run, "loss")) == list(range(10, 151, 10))


def test_a_fresh_start_also_replaces_the_series_that_count_epochs(tmp_path):
    run = from_rows(tmp_path, [*mmengine([1, 2, 3], 10, 50), *mmengine([1], 10, 50)])
    assert (len(shown(run, "loss")), shown(run, "accuracy/top1")) == (5, {1: 1})
    assert list(shown(run, "accuracy/top1", attempt=1)) == [1, 2, 3]


@pytest.mark.parametrize(
    "jobs",
    [
        [[0, 1, 2], [0, 1], [0, 1]],
        [[0, 1]] * 5,
        [[1, 2, 3], [1]],
        [[0, 1], [0, 1, 2, 3]],
        [[12, 40, 77, 95], [9, 33, 60, 90]],
    ],
)
def test_jobs_appended_to_one_file_are_attempts(tmp_path, jobs):
    run = from_rows(tmp_path, [{"epoch": e, "loss": j} for j, job in enumerate(jobs) for e in job])
    expected = [dict.fromkeys(job, j) for j, job in enumerate(jobs)]
    assert [shown(run, "loss", attempt=attempt) for attempt in run.attempts] == expected
    assert shown(run, "loss") == expected[-1]


@pytest.mark.parametrize(
    "steps",
    [
        [1, 2, 4, 3, 5],
        [1, 2, 3, 4, 2, 5],
        [5, 4, 3, 2, 1],
        [*range(10, 20), *range(10)],
        sorted(range(120), key=str),
        random.Random(0).sample(range(200), 200),
    ],
)
def test_rows_that_are_only_out_of_order_all_show(tmp_path, steps):
    run = from_rows(tmp_path, [{"step": step, "loss": step} for step in steps])
    assert (run.attempts, shown(run, "loss")) == ([1], {step: step for step in steps})


def test_too_many_guesses_refuse_nothing(tmp_path):
    run = from_rows(tmp_path, [{"step": n % 2, "loss": n} for n in range(2100)])
    assert (run.attempts, shown(run, "loss")) == ([1], {n: n for n in range(2100)})


@pytest.mark.parametrize("first", [0, 1])
def test_a_step_within_the_epoch_is_counted_through_a_resume(tmp_path, first):
    rows = []
    for job, epochs in enumerate([range(4), range(2, 3)]):
        for epoch in epochs:
            rows += [{"epoch": epoch + first, "iter": i + first, "loss": job} for i in range(3)]
            rows.append({"epoch": epoch + first, "iter": 2 + first, "val": epoch})
    run = from_rows(tmp_path, rows)
    assert run.attempts == [1, 2]
    assert shown(run, "loss") == {step + first: step >= 6 for step in range(9)}
    assert shown(run, "val") == {2 + first: 0, 5 + first: 1, 8 + first: 2}


def test_an_epoch_may_end_with_a_row_at_a_low_step(tmp_path):
    rows = []
    for epoch in (1, 2, 3):
        rows += [{"epoch": epoch, "iter": i, "loss": epoch} for i in (50, 100)]
        rows.append({"epoch": epoch, "iter": 20, "val": epoch})
    run = from_rows(tmp_path, rows)
    assert (run.attempts, list(shown(run, "loss"))) == ([1], [50, 100, 150, 200, 250, 300])
    assert shown(run, "val") == {20: 1, 120: 2, 220: 3}


def test_in_any_log_a_series_whose_steps_only_rise_stays_whole():
    restarted = 0
    for seed in range(400):
        rng, log, steps = random.Random(seed), [], [0] * 4
        points = SourcePoints(Path("log"), Path())
        rates, strides = [rng.random() for _ in steps], [rng.choice([1, 1, 7]) for _ in steps]
        for _ in range(rng.randint(2, 60)):
            if rng.random() < 0.1:
                points.file_starts += [len(log)] * rng.randint(0, 1)
                share = rng.choice([0, rng.random()])
                steps[1:] = [int(s * share) if rng.random() < 0.8 else s for s in steps[1:]]
            for id in range(4):
                if rng.random() < rates[id]:
                    steps[id] += strides[id]
                    log.append((steps[id], len(log), 0.0, points.id("abcd"[id])))
        points.extend(data := np.array(log, POINT), {})
        owners, starts, counted = split(points)
        restarted += len(starts) > 1
        for place in np.flatnonzero(data["id"] == points.ids.get("a")):
            step = data["step"][place]
            assert counted is None or counted[place] == step, seed
            assert all(s is not None and step < s for s in starts[owners[place] + 1 :]), seed
    assert restarted > 40


def crashing_jobs(rng, points, is_text):
    """Logs jobs that each go back to an epoch's end. Gives their number, and the loss's steps."""
    every, epoch = rng.choice([(1, 4), (1, 10), (5, 10), (10, 50)])
    extras = [name for name in ("lr", "val", "by_epoch", "hp", "epoch") if rng.random() < 0.5]
    log, start, jobs = [], 0, rng.randint(2, 4)
    for job in range(jobs):
        rows = [(0, {"hp": 1})]
        stop = start + every * rng.randint(3, 30)
        for step in range(start + every, stop + 1, every):
            rows.append((step, {"lr": 1, "loss": job, "epoch": (step - 1) // epoch}))
            if step % epoch == 0:
                rows += [(step, {"val": 1}), (step // epoch, {"by_epoch": 1})]
        points.file_starts += [] if is_text else [len(log)]
        for line, (step, row) in enumerate(rows, len(log) * 3):
            for name in (name for name in row if name in ("loss", *extras)):
                log.append((step, len(log), row[name], points.id(name)))
                points.lines.extend([line] * is_text)
        start = rng.choice([0, *range(0, stop - 2 * every + 1, epoch)])
    points.extend(np.array(log, POINT), {})
    return jobs, list(range(every, stop + 1, every))


@pytest.mark.parametrize("is_text", [False, True])
def test_every_real_restart_is_found_whatever_else_is_logged(is_text):
    for seed in range(200):
        points = SourcePoints(Path("log"), Path())
        jobs, expected = crashing_jobs(random.Random(seed), points, is_text)
        owners, starts, counted = split(points)
        steps = points.all()["step"] if counted is None else counted
        visible = [
            steps[place]
            for place in np.flatnonzero(points.all()["id"] == points.ids["loss"])
            if all(s is not None and steps[place] < s for s in starts[owners[place] + 1 :])
        ]
        assert (len(starts), visible) == (jobs, expected), seed


@pytest.mark.parametrize("step", [0, 12])
@pytest.mark.parametrize("logs_training", [False, True])
def test_an_evaluation_after_training_is_no_attempt(tmp_path, step, logs_training):
    """Hugging Face's Trainer opens a file for it, at its last step, or at 0 if it is a new one."""
    for steps in ([4, 8, 12], [step]):
        with SummaryWriter(tmp_path / "tb") as writer:
            for at in steps:
                for name in ["train/loss"] * (logs_training and len(steps) > 1) + ["eval/loss"]:
                    writer.add_scalar(name, at, at)
                    writer.add_scalar("train/epoch", at / 4, at)
    run = imported(tmp_path / "tb")
    assert (run.attempts, shown(run, "eval/loss")) == ([1], {at: at for at in (4, 8, 12, step)})


@pytest.mark.parametrize(
    ("start", "purge", "expected"),
    [(2, None, range(10)), (2, 2, range(10)), (0, None, range(6, 12)), (0, 0, range(6, 12))],
)
def test_values_without_a_step_are_numbered_and_hide_no_restart(tmp_path, start, purge, expected):
    count = iter(range(12))
    for job, steps in enumerate([range(6), range(start, 6)]):
        with SummaryWriter(tmp_path / "tb", purge_step=purge if job else None) as writer:
            writer.add_scalar("once", job)
            for step in steps:
                writer.add_scalar("reward", next(count))
                writer.add_scalar("loss", job, step)
    run = imported(tmp_path / "tb")
    assert (run.attempts, shown(run, "reward")) == ([1, 2], dict(enumerate(expected)))
    assert shown(run, "loss") == {step: step >= start for step in range(6)}
    assert shown(run, "once") == {0: 1}


def test_rows_that_are_all_at_step_0_are_numbered(tmp_path):
    run = from_rows(tmp_path, [{"step": 0, "epoch": 0, "loss": loss} for loss in (3, 1, 2)])
    assert (shown(run, "loss"), shown(run, "epoch")) == ({0: 3, 1: 1, 2: 2}, {0: 0})
