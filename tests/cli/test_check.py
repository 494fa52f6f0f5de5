"""`steplog check`, and that every other view of a run has its verdict."""

import json
import os
import shutil
import time
from math import inf, nan
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from single import start
from viewer.page_kit import write_attempt
from wide_runs import write_table

import steplog as sl
from steplog._base.settings import Settings
from steplog.analysis.health.diagnosis import troubles
from steplog.analysis.health.verdicts import verdict
from steplog.cli.checking import subjects
from steplog.store.format.schema import Event
from steplog.store.read.attempt import Attempt
from steplog.store.read.search import runs_below
from steplog.viewer.catalog import RunIndex

GOLDEN = Path(__file__).parents[1] / "golden"


def losses(steps=300, **changes):
    """A noisy fall. `at_200=50` multiplies that step, and `from_200=50` all from there on."""
    values = (1 + 2 / np.sqrt(np.arange(1, steps + 1))) * np.random.default_rng(0).normal(
        1, 0.02, steps
    )
    for key, factor in changes.items():
        how, step = key.split("_")
        values[int(step) - 1 : int(step) if how == "at" else None] *= factor
    return values.tolist()


def train(run, values):
    for value in values:
        sl.log_averaged("loss", value)
        sl.log_averaged("half", value / 2)
        run.step()
    run.flush()


def checked(cli, path="run", *, healthy):
    """The JSON, after a comparison with the text, `ls`, `show`, the report and the viewer."""
    code = 0 if healthy else 3
    answer = json.loads(cli("check", path, "--json", code=code).stdout)
    assert answer["healthy"] is healthy
    status, health = answer["status"], answer["health"]
    condition = f"{status} ({health})" if health else status
    word = "healthy" if healthy else "not healthy"
    assert f" is {word}: {condition} " in cli("check", path, code=code).stdout
    (listed,) = json.loads(cli("ls", path, "--json", "--brief").stdout)
    (row,) = RunIndex([path]).table("")["runs"]
    for other in (listed, row, json.loads(cli("show", path, "--json").stdout)):
        assert (other["status"], other["health"]) == (status, health)
    return answer


def brief(answer):
    return [(one["kind"], one["step"], one["recovered"]) for one in answer["findings"]]


@pytest.mark.parametrize(
    ("status", "kinds"),
    [("running", []), ("finished", []), ("interrupted", ["interrupted"]), ("failed", ["failure"])],
)
def test_a_run_is_healthy_while_it_runs_and_once_it_has_finished(store, cli, status, kinds):
    store("run", {"loss": [3, 2, 1]}, status=status)
    answer = checked(cli, healthy=not kinds)
    assert (answer["status"], brief(answer)) == (status, [(kind, 3, False) for kind in kinds])


@pytest.mark.parametrize("health", [True, False])
def test_a_divergence_is_found_live_or_in_the_series_and_a_rollback_ends_it(cli, health):
    with start("run", health=health) as run:
        train(run, losses(at_100=30, from_200=20))
        answer = checked(cli, healthy=False)
        assert answer["health"] == "diverged"
        assert brief(answer) == [("diverged", 200, False), ("spike", 100, True)]
        assert "running (diverged)" in cli("report", "run", "-o", "-").stdout
        assert "run" in cli("ls", ".", "--where", "diverged").stdout
        run.rewind(190)
        train(run, losses()[190:])
    assert brief(checked(cli, healthy=True)) == [("spike", 100, True)]
    assert "Recovered from" in cli("check", "run").stdout


def test_a_divergence_that_ends_is_only_listed(store, cli):
    store("run", {"loss": losses(600, from_200=20, from_400=1 / 20)})
    assert brief(checked(cli, healthy=True)) == [("diverged", 200, True)]


def test_a_jump_at_a_resume_is_a_divergence(cli):
    with start("run") as run:
        train(run, losses(200))
    with start("run") as run:
        run.rewind(200)
        train(run, losses(from_201=20)[200:])
    assert brief(checked(cli, healthy=False)) == [("diverged", 201, False)]


@pytest.mark.parametrize("health", [True, False])
def test_the_nan_that_lasts_is_told_first_and_the_one_that_passed_is_listed(cli, health):
    with start("run", health=health) as run:
        train(run, [1, nan, 1, 1, 1, inf, nan, nan])
    answer = checked(cli, healthy=False)
    assert brief(answer) == [("nonfinite", 6, False)] * 2 + [("nonfinite", 2, True)] * 2
    assert answer["findings"][0]["name"] == "loss"
    assert cli("check", "run", code=3).stdout.splitlines()[1] == (
        '  "loss" became inf at step 6. 1 more series followed in that step.'
    )


@pytest.mark.parametrize(("nan_from", "recovered"), [(103, False), (150, True)])
def test_a_spike_began_it_only_if_the_loss_had_not_come_back_before_the_nan(
    store, cli, nan_from, recovered
):
    store("run", {"loss": losses(from_100=50, from_103=1 / 50, **{f"from_0{nan_from}": nan})})
    spike, bad = ("spike", 100, recovered), ("nonfinite", nan_from, False)
    assert brief(checked(cli, healthy=False)) == ([bad, spike] if recovered else [spike, bad])


def test_a_nan_comes_before_the_error_that_it_caused_with_the_lines_around_it(cli):
    def script():
        with start("run") as run:
            for step in range(1, 41):
                sl.log(f"batch {step} \x1b[31m")
                train(run, [nan if step >= 20 else 1.0])
            raise FloatingPointError("gave up")

    with pytest.raises(FloatingPointError):
        script()
    answer = checked(cli, healthy=False)
    assert brief(answer) == [("nonfinite", 20, False)] * 2 + [("failure", 41, False)]
    assert [line["shown_step"] for line in answer["log"]] == [17, 18, 19, 20, 21, 22]
    text = cli("check", "run", code=3).stdout
    assert text.splitlines()[1].startswith('  First: "loss" first became NaN at step 20')
    assert "  Then:  Error in step 41 on rank 0: FloatingPointError: gave up" in text
    assert "batch 20 \\x1b[31m" in text
    assert 'raise FloatingPointError("gave up")' in text


def test_the_layer_and_the_lines_of_the_rank_at_fault_are_found_among_many(cli, tmp_path):
    def row(step):
        outputs = {
            "embed": 1.0,
            "mlp": 1.0 if step < 5 else "NaN",
            "head": 1.0 if step < 5 else "NaN",
        }
        values = {"loss": outputs["head"]}
        values |= {f"layers/activation_max/{layer}": value for layer, value in outputs.items()}
        return step, values, {"extremes": {n: [v, v, 57] for n, v in values.items()}}

    logs = [(step, rank, "INFO", f"shard {rank}") for step in range(9) for rank in range(64)]
    write_attempt(tmp_path / "run", map(row, range(1, 10)), logs=logs, world_size=64)
    answer = checked(cli, healthy=False)
    first = answer["findings"][0]
    assert (first["step"], first["ranks"], first["layer"]) == (5, [57], "mlp")
    assert (5, "shard 57") in [(line["shown_step"], line["message"]) for line in answer["log"]]
    assert len(cli("check", "run", code=3).stdout.splitlines()) < 15

    shown = cli("show", "run").stdout
    assert "activation_max/mlp" not in shown
    assert "3 layer series left out; choose with -m 'layers/activation_max/*'" in shown
    assert "activation_max/mlp" in cli("show", "run", "-m", "layers/activation_max/*").stdout


def test_a_stall_that_has_passed_and_a_straggler_are_only_listed(store, cli):
    events = [Event(1.0, 1, "straggler", "Slow.", (3,)), Event(2.0, 2, "stall", "Stuck.", (1,))]
    store("stuck", {"loss": [1, 1]}, events=events, status="running")
    assert brief(checked(cli, "stuck", healthy=False)) == [
        ("stall", 2, False),
        ("straggler", 1, True),
    ]
    assert cli("check", "stuck", code=3).stdout.endswith("  Stuck.\n\nSlow ranks\n  Slow.\n")
    store("moved", {"loss": [1, 1, 1]}, events=events, status="running")
    assert brief(checked(cli, "moved", healthy=True)) == [
        ("straggler", 1, True),
        ("stall", 2, True),
    ]


@pytest.mark.parametrize(("skipped", "healthy"), [(1, True), (2, True), (3, False)])
def test_a_gradient_norm_may_end_on_steps_that_a_scaler_skipped(store, cli, skipped, healthy):
    store("run", {"loss": [1] * 9, "grad_norm": [inf] * 4 + [1] * (5 - skipped) + [inf] * skipped})
    assert bool(checked(cli, healthy=healthy)["findings"]) is not healthy


def test_another_tools_log_is_checked_as_it_is_and_once_imported(cli, tmp_path):
    for name, values in {"good": losses(), "bad": losses(from_200=20)}.items():
        rows = "".join(f"{step},{value}\n" for step, value in enumerate(values, 1))
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.csv").write_text(f"step,loss\n{rows}")
        os.utime(tmp_path / name / "metrics.csv", (1e9, 1e9))
    assert cli("check", "good/metrics.csv").stdout == (
        "good/metrics.csv is healthy: finished at step 300.\n"
    )
    assert "holds 2 runs of other tools" in cli("check", ".", code=1).stderr
    direct = json.loads(cli("check", "bad", "--wait", "--json", code=3).stdout)
    cli("import", "bad", "run")
    assert brief(direct) == brief(checked(cli, healthy=False)) == [("diverged", 200, False)]
    assert brief(checked(cli, (tmp_path / "run").as_uri(), healthy=False)) == brief(direct)


def test_a_log_that_was_just_written_is_watched_for_growth(cli, tmp_path, monkeypatch):
    (log := tmp_path / "a.csv").write_text("step,loss\n1,2\n")
    os.utime(log, (time.time() - 20,) * 2)
    assert "so it may still be running" in cli("check", "a.csv").stderr
    assert "running at step 1" in cli("check", "a.csv", "--timeout", "0.01").stdout
    os.utime(log, (time.time() + 20,) * 2)  # A file server's clock.
    clock = SimpleNamespace(sleep=lambda _: log.write_text("step,loss\n1,2\n2,1\n"))
    monkeypatch.setattr(subjects, "time", clock)
    assert cli("check", "a.csv").stdout == "a.csv is healthy: running at step 2.\n"


def test_a_damaged_log_is_not_simply_healthy(cli, tmp_path):
    from importers.test_following import scalar

    (log := tmp_path / "events.out.tfevents.1").write_bytes(b"x" * 99)
    assert "no value in it can be read" in cli("check", ".", code=1).stderr
    log.write_bytes(scalar("loss", 1, 1) + b"x" * 99 + scalar("loss", 1, 2))
    done = cli("check", ".")
    assert "is healthy, as far as can be told: finished at step 2" in done.stdout
    assert "A damaged stretch" in done.stderr


def test_a_run_whose_events_are_lost_is_judged_from_its_series(cli, tmp_path):
    with start("run") as run:
        train(run, [1, nan])
    (tmp_path / "run/attempt-0001/event-000001.jsonl").unlink()
    assert checked(cli, healthy=False)["health"] == "nonfinite"


@pytest.mark.parametrize(("folder", "status"), [("v1", "lost"), ("v2", "finished")])
def test_runs_of_earlier_releases_are_checked(cli, tmp_path, folder, status):
    shutil.copytree(GOLDEN / folder / "run", tmp_path / "run")
    assert checked(cli, healthy=status == "finished")["status"] == status


def test_no_run_is_an_error_and_no_verdict(cli):
    assert "There is no folder nowhere" in cli("check", "nowhere", code=1).stderr
    cli("check", "nowhere", "--timeout", "nan", code=2)


def test_a_list_reads_no_rows_of_a_run_that_was_checked_as_it_trained(cli, monkeypatch):
    with start("run") as run:
        train(run, losses(at_100=30))
    monkeypatch.delattr(Attempt, "list_parts")
    assert "finished" in cli("ls", "run", "--brief").stdout
    assert [row["status"] for row in RunIndex(["run"]).table("")["runs"]] == ["finished"]


def test_the_viewer_judges_series_a_few_runs_at_each_poll(store, tmp_path):
    for name in "abc":
        store(name, {"loss": losses(from_200=20)})
    index, cursor, news = RunIndex([tmp_path], Settings(judging=0)), "", []
    for _ in range(4):
        table = index.table(cursor)
        cursor = table["cursor"]
        news.append([row["id"] for row in table["runs"] if row["health"] == "diverged"])
    assert news == [["c"], ["b"], ["a"], []]


@pytest.mark.parametrize(
    ("shape", "onset"),
    [
        (lambda step: 1 + 19 * (step >= 7_777), 7_777),
        (lambda step: 1 + 19 * (step >= 19_950), 19_950),
        (lambda step: 1 + 19 * ((step >= 7_777) & (step < 15_000)), None),
        (lambda step: 1 + 2 * (step % 21 > 0), None),  # In time with an even sample.
        (lambda step: 1 + 0.6 * step / 20_000, None),
    ],
)
def test_a_sample_of_a_long_run_gives_the_verdict_of_all_its_points(tmp_path, shape, onset):
    noise = np.random.default_rng(0).normal(1, 0.02, 20_000)
    write_table(tmp_path / "run", {"loss": noise * shape(np.arange(1, 20_001))})
    (run,) = runs_below(tmp_path)
    expected = onset and ("diverged", f"'loss' has not come back since step {onset:,}.")
    assert verdict(run) == expected
    assert [one.step for one in troubles(run, "finished") if not one.recovered] == [onset][
        : bool(onset)
    ]


@pytest.mark.parametrize(("step", "healthy"), [(190, True), (250, False)])
def test_a_fork_is_healthy_only_if_it_branched_off_before_the_fault(cli, step, healthy):
    with start("parent") as run:
        train(run, losses(from_200=20))
    with start("run", parent="parent") as run:
        run.rewind(step)
        train(run, losses(from_200=1 if healthy else 20)[step:])
    assert brief(checked(cli, healthy=healthy)) == [("diverged", 200, False)] * (not healthy)
