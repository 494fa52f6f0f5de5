import json
from math import nan

import pytest
from single import start

import steplog as sl
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Event


def shown(cli):
    """The health in the JSON of `ls` and `show`, which their text must agree with."""
    (listed,) = json.loads(cli("ls", "run", "--json", "--brief").stdout)
    health = json.loads(cli("show", "run", "--json").stdout)["health"]
    assert listed["health"] == health
    for command in ("ls", "show"):
        assert (f"{listed['status']} (" in cli(command, "run").stdout) == bool(health)
    return listed["status"], health


@pytest.mark.parametrize(
    "moved", [Rows.single(3, 0.0, {"loss": 1}, "window"), Rows.single(3, 0.0, {"system/cpu": 1})]
)
def test_a_run_is_stalled_until_all_ranks_finish_another_step(store, cli, moved):
    stall = Event(1000.0, 2, "stall", "Step 3 has not ended.")
    writer = store("run", {"loss": [1, 1]}, events=[stall], status="running")
    assert shown(cli) == ("running", "stalled")
    writer.add_rows(Rows.single(3, 0.0, {"loss": 1}, "window", provisional=True, missing=(1,)))
    writer.add_rows(Rows.single(99, 0.0, {"note": "planned"}))
    assert writer.barrier(False).wait(60)
    assert shown(cli) == ("running", "stalled")
    writer.add_rows(moved)
    assert writer.barrier(False).wait(60)
    assert shown(cli) == ("running", None)
    assert "stall at 2" in cli("show", "run").stdout


def train(run, losses):
    for loss in losses:
        sl.log_averaged("loss", loss)
        run.step()
    run.flush()


def test_a_run_is_nonfinite_only_while_its_newest_value_is(cli):
    with start("run") as run:
        train(run, [1, nan])
        assert shown(cli) == ("running", "nonfinite")
        train(run, [1])
        assert shown(cli) == ("running", None)
        assert "nonfinite at 2" in cli("show", "run").stdout
        run.rewind(1)
        train(run, [1])
        assert [event.abandoned for event in sl.open_run("run").events()] == [True]
        assert "nonfinite" not in cli("show", "run").stdout
        train(run, [nan])
    assert shown(cli) == ("finished", "nonfinite")
    assert "Health  nonfinite: 'loss' is nan" in str(sl.open_run("run"))


def test_a_side_jobs_nan_is_not_the_runs(cli):
    with start("run") as run:
        train(run, [1])
    with start("run") as run:
        run.write({"acc": nan}, step=1)
    assert shown(cli) == ("finished", None)


@pytest.mark.filterwarnings("ignore:.*The rest is read:RuntimeWarning")
def test_show_says_what_is_missing(store, cli, tmp_path):
    store("run", {"loss": [1, 1]})
    assert "Missing data" not in cli("show", "run").stdout
    path = tmp_path / "run/attempt-0001/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dropped": {"rows": 1200}}))
    path.with_name("journal-000001.jsonl").write_text("")
    text = cli("show", "run").stdout
    assert "1,200 rows could not be stored" in text
    assert "attempt-0001/journal-000001.jsonl: the file is cut" in text
    assert json.loads(cli("show", "run", "--json").stdout)["dropped"] == {"rows": 1200}


def test_show_and_the_report_explain_a_verdict_whose_event_is_hidden(store, cli):
    event = Event(1.0, 3, "nonfinite", "first", name="loss")
    store("run", {"loss": [1, 1, nan]}, events=[event])
    store("run", {"loss": [1, 1, nan]}, start=1)
    assert shown(cli) == ("finished", "nonfinite")
    health = cli("show", "run").stdout.partition("\nHealth\n")[2]
    assert health == "  nonfinite now  'loss' is nan at its newest step, 4.\n"
    assert "is nan at its newest step, 4." in cli("report", "run", "-o", "-").stdout


def test_show_tells_which_steps_a_later_attempt_hid(store, cli):
    store("run", {"loss": [1] * 9})
    store("run", {"loss": [1] * 5})
    store("run", {"loss": [1] * 4}, start=3)
    store("run", {"loss": [1]}, start=7)
    assert cli("show", "run").stdout.partition("\nHidden steps\n")[2].splitlines() == [
        "  attempt 2  went up to step 5, and then attempt 3 resumed from step 3",
        "  attempt 1  went up to step 9, and then attempt 2 started afresh",
    ]
    assert json.loads(cli("show", "run", "--json").stdout)["hidden"] == [
        {"attempt": 1, "after": None, "last_step": 9, "by": 2},
        {"attempt": 2, "after": 3, "last_step": 5, "by": 3},
    ]
