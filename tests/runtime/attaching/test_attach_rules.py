"""What an attach stores and what hides it, in one process."""

import json
import math

import pytest
from launch import stored
from single import Rows, in_thread, start

import steplog as sl


def train(folder, steps, *, resume=None, value=1.0, **options):
    run = start(folder, health=False, **options)
    if resume is not None:
        run.rewind(resume)
    return go_on(run, steps, value)


def go_on(run, steps, value=1.0):
    for _ in range(steps):
        sl.log_averaged("loss", value)
        run.step()
    run.flush()
    return run


def play(actor, *returns):
    for value in returns:
        actor.step()
        actor.write({"return": value})
    actor.flush()
    return actor


def actor(folder, name="a"):
    """On a thread of its own, as if in another process."""
    return in_thread(lambda: sl.attach(folder, name))


def episodes(folder, name="a"):
    return stored(folder).get(f"{name}/return", {})


def test_every_kind_of_value_is_stored_below_the_name(tmp_path):
    logger = Rows()
    with sl.attach(tmp_path, "actor/3", loggers=[logger]) as run:
        for i in range(1, 301):  # Most of them take the worker's shortcut.
            sl.log_averaged("return", i)
            run.step()
            if i % 100 == 0:
                run.flush()
        sl.log_averaged("return", 1)
        sl.log_averaged("return", 5)
        sl.log_distribution("actions", [1, 2])
        run.step()
        with sl.group("test"):
            sl.log_summed("wins", 2)
        run.write({"note": "hi", "frames": 7})
        assert run.compute()["return"] == 3
    found, reader = stored(tmp_path), sl.open_run(tmp_path)
    assert found.pop("actor/3/return") == {**{i: i for i in range(1, 301)}, 301: 3}
    assert sum(found.pop("actor/3/actions")[301].counts) == 2
    rest = {"test/wins": 2, "note": "hi", "frames": 7}
    assert found == {f"actor/3/{name}": {301: value} for name, value in rest.items()}
    assert {name for _, row in logger.rows for name in row} == set(reader.names()) == {*run.latest}


def test_a_window_keeps_its_extremes(tmp_path):
    with sl.attach(tmp_path, "a", log_every=2) as run:
        for value in (1, 5):
            sl.log_averaged("return", value)
            run.step()
    series = sl.open_run(tmp_path).series("a/return")
    assert (*series.low, *series.values, *series.high) == (1, 3, 5)


@pytest.mark.parametrize("log_every", [1, 4])
def test_the_counter_goes_on_from_the_last_step_of_its_name(tmp_path, log_every):
    play(actor(tmp_path, "a/b"), *range(50)).close()
    for expected in (0, 6):
        with sl.attach(tmp_path, "a", log_every=log_every) as run:
            assert run.global_step == expected
            for _ in range(6):
                sl.log_summed("frames", 1)
                run.step()
    frames = stored(tmp_path)["a/frames"]
    assert (max(frames), sum(frames.values())) == (12, 12)


def test_a_restart_does_not_write_over_the_last_write(tmp_path):
    for returns in ([10, 11], [12], [13]):
        with sl.attach(tmp_path, "a") as run:
            for value in returns:
                run.write({"return": value})
                run.step()
    assert episodes(tmp_path) == {0: 10, 1: 11, 2: 12, 3: 13}


def test_a_sealed_attach_reads_whole_and_its_counter_goes_on(tmp_path):
    text = "x" * 100_000
    with sl.attach(tmp_path, "a") as run:
        for _ in range(3):
            run.write({"text": text})
            run.step()
            run.flush()
    assert list(tmp_path.glob("*/segment-*"))
    assert stored(tmp_path) == {"a/text": dict.fromkeys(range(3), text)}
    assert sl.open_run(tmp_path).damage == []
    assert sl.attach(tmp_path, "a").global_step == 3


def test_an_actor_can_go_back_to_its_own_checkpoint(tmp_path):
    run = play(sl.attach(tmp_path, "a"), 1, 2)
    state = run.state_dict()
    play(run, 3).load_state_dict(state)
    play(run, 30, 40).close()
    assert episodes(tmp_path) == {1: 1, 2: 2, 3: 30, 4: 40}


def test_the_first_trainer_hides_nothing_and_does_not_say_so(tmp_path, caplog):
    play(actor(tmp_path), 1, 2).close()
    with sl.attach(tmp_path) as baseline:
        baseline.write({"accuracy": 0.1})
    train(tmp_path, 1).close()
    assert stored(tmp_path) == {"a/return": {1: 1, 2: 2}, "accuracy": {0: 0.1}, "loss": {1: 1}}
    assert not caplog.text


def test_a_resume_hides_no_named_series(tmp_path):
    first = train(tmp_path, 5)
    play(actor(tmp_path, "ended"), *range(8)).close()
    living = play(actor(tmp_path), *range(8))
    first.close()
    train(tmp_path, 1, resume=2).close()
    play(living, 8).close()
    assert list(stored(tmp_path)["loss"]) == [1, 2, 3]
    assert (len(episodes(tmp_path, "ended")), len(episodes(tmp_path))) == (8, 9)


def test_a_fresh_start_hides_what_was_attached_before_the_previous_trainer_ended(tmp_path):
    early = play(actor(tmp_path, "early"), 1)
    first = train(tmp_path, 2)
    late = play(actor(tmp_path, "late"), 1)
    first.close()
    early.close()
    play(late, 2).close()  # Its last episode ends after the trainer.
    play(actor(tmp_path, "next"), 5).close()
    second = train(tmp_path, 1, value=2.0)
    play(actor(tmp_path, "late"), 7).close()
    second.close()
    assert stored(tmp_path) == {"next/return": {1: 5}, "loss": {1: 2}, "late/return": {1: 7}}
    assert sl.open_run(tmp_path).series("late/return", attempt=3).values.tolist() == [1, 2]


def test_an_actor_that_outlives_a_fresh_start_keeps_what_it_logs_from_then_on(tmp_path):
    first = train(tmp_path, 2)
    living = play(actor(tmp_path), 1, 2)
    first.close()
    train(tmp_path, 1).close()
    reader = sl.open_run(tmp_path)
    assert reader.names() == ["loss"]
    assert episodes(tmp_path) == {}
    play(living, 3)
    assert episodes(tmp_path) == {3: 3}
    living.close()
    assert reader.table()["value"].to_pylist() == [1, 3]
    assert actor(tmp_path).global_step == 3


def test_unnamed_series_stand_at_the_trainers_steps_and_are_hidden_with_them(tmp_path):
    first = train(tmp_path, 9)
    living = actor(tmp_path, None)
    living.write({"b": 2}, step=2)
    living.write({"b": 8}, step=8)
    living.flush()
    first.close()
    with sl.attach(tmp_path) as ended:
        for step in (3, 6):
            sl.log_averaged("a", step)
            ended.step(to=step)
    assert {name: list(each) for name, each in stored(tmp_path).items() if name != "loss"} == {
        "a": [3, 6],
        "b": [2, 8],
    }
    train(tmp_path, 3, resume=4).close()
    living.write({"b": 7}, step=7)
    living.close()
    found = stored(tmp_path)
    assert (found["a"], found["b"]) == ({3: 3}, {2: 2, 7: 7})
    train(tmp_path, 1).close()
    assert stored(tmp_path) == {"loss": {1: 1}}


def test_an_unnamed_attach_stands_at_the_trainers_step_until_it_names_one(tmp_path, caplog):
    train(tmp_path, 7).close()
    with sl.attach(tmp_path) as run:
        assert run.global_step == 7
        run.write({"written": 1})
        with sl.group("test"):
            sl.log_averaged("grouped", 2)
        sl.log_averaged("logged", 3)
    with sl.attach(tmp_path) as run:
        run.rewind(0)
        with sl.group("rewound"):
            sl.log_averaged("grouped", 4)
    assert not caplog.text
    with sl.attach(tmp_path) as run:
        sl.log_averaged("stepped", 5)
        run.step()
    found = stored(tmp_path)
    del found["loss"]
    assert found == {
        "written": {7: 1},
        "test/grouped": {7: 2},
        "logged": {7: 3},
        "rewound/grouped": {0: 4},
        "stepped": {8: 5},
    }
    assert "give attach a name" in caplog.text


def test_an_attach_never_replaces_a_point_of_the_trainer(tmp_path, caplog):
    train(tmp_path, 2).close()
    with sl.attach(tmp_path) as run:
        run.write({"loss": 99}, step=2)
    reader = sl.open_run(tmp_path)
    assert reader.series("loss").values.tolist() == [1, 1] == reader.table()["value"].to_pylist()
    assert reader.series("loss", attempt=2).values.tolist() == [99]
    assert "the trainer also stores 'loss'" in caplog.text


def test_a_script_that_only_writes_is_still_the_trainer_beside_actors(tmp_path):
    for value in (1, 2):
        play(actor(tmp_path), value).close()
        with start(tmp_path, config={"try": value}) as run:
            for step in (1, 2, 3):
                run.write({"loss": value}, step=step)
    assert stored(tmp_path) == {"loss": {1: 2, 2: 2, 3: 2}, "a/return": {2: 2}}
    assert sl.open_run(tmp_path).config == {"try": 2}


def test_logging_stays_with_the_open_run_on_its_thread(tmp_path, caplog):
    run = train(tmp_path, 1)
    with sl.attach(tmp_path, "side") as side:
        go_on(run, 1)
        in_thread(lambda: sl.log_averaged("loss", 3.0))  # A thread that has opened nothing.
        run.step()
        side.step()
        side.write({"x": 1})
    go_on(run, 1).close()
    assert stored(tmp_path) == {"loss": {1: 1, 2: 1, 3: 3, 4: 1}, "side/x": {1: 1}}
    assert "go to that Run" in caplog.text


def test_another_thread_logs_to_its_own_attach(tmp_path):
    run = train(tmp_path, 1)

    def act():
        with sl.attach(tmp_path, "a") as own:
            sl.log_averaged("return", 5)
            sl.log("from the actor")
            in_thread(lambda: go_on(run, 1))
            own.step()

    in_thread(act)
    go_on(run, 1).close()
    assert stored(tmp_path) == {"loss": {1: 1, 2: 1, 3: 1}, "a/return": {1: 5}}
    assert "from the actor" in (tmp_path / "attempt-0002/log-000001.jsonl").read_text()


def test_a_run_that_opens_later_leaves_an_attach_open(tmp_path):
    side = sl.attach(tmp_path, "a")
    train(tmp_path, 1).close()
    sl.log_averaged("return", 4)
    side.step()
    side.close()
    assert stored(tmp_path) == {"loss": {1: 1}, "a/return": {1: 4}}


def test_a_second_attach_of_one_name_in_a_process_warns_and_goes_on_after_it(tmp_path, caplog):
    first = sl.attach(tmp_path, "a")
    first.step(to=5)
    assert sl.attach(tmp_path, "a").global_step == 5
    assert '"a" is still open' in caplog.text
    first.step()


def test_the_config_is_the_trainers(tmp_path, caplog):
    early = sl.attach(tmp_path, config={"lr": 5})
    early.flush()
    assert "config is ignored" in caplog.text
    assert sl.open_run(tmp_path).config == {}
    train(tmp_path, 1, config={"lr": 1}, name="ppo").close()
    early.update_config({"test_set": "v2"})
    early.close()
    reader = sl.open_run(tmp_path)
    assert (reader.name, reader.config) == ("ppo", {"lr": 1, "test_set": "v2"})


def test_a_folder_with_only_attaches_has_their_status_until_a_trainer_comes(tmp_path):
    living = play(actor(tmp_path), 1)
    with pytest.raises(KeyError), sl.attach(tmp_path, "b"):
        raise KeyError("no level")
    reader = sl.open_run(tmp_path)
    assert (reader.status, reader.error) == ("running", None)
    train(tmp_path, 1).close()
    assert (reader.status, reader.error) == ("finished", None)
    living.close()


def test_there_is_no_display_and_no_system_series_unless_asked(tmp_path, capfd):
    with sl.attach(tmp_path, "a") as run:
        sl.log_averaged("return", math.nan)
        run.step()
    assert capfd.readouterr() == ("", "")
    assert sl.open_run(tmp_path).events() == []
    with sl.attach(tmp_path, "a", health=True) as run:
        sl.log_averaged("return", math.nan)
        run.step()
    (event,) = sl.open_run(tmp_path).events()
    assert (event.kind, event.name, event.step) == ("nonfinite", "a/return", 2)


def test_only_the_attaches_need_the_second_format(tmp_path):
    run = train(tmp_path, 1)
    play(actor(tmp_path), 1).close()
    run.close()
    manifests = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/manifest.json")))
    assert [each["format_version"] for each in manifests] == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "cure"),
    [
        ((None,), {}, TypeError, "run.model_dir"),
        (("",), {}, ValueError, "run.model_dir"),
        (("s3://bucket/run",), {}, ValueError, "mirror="),
        (("r", 3), {}, TypeError, "actor/3"),
        (("r", ""), {}, ValueError, "actor/3"),
        (("r", "actor/"), {}, ValueError, "actor/3"),
        (("r", "x" * 201), {}, ValueError, "200"),
        (("r", "\udc80"), {}, ValueError, "surrogate"),
        (("r",), {"local": False}, ValueError, "Run()"),
        (("r",), {"log_every": 0}, ValueError, "log_every"),
        (("r",), {"colour": 1}, TypeError, "colour"),
    ],
)
def test_a_mistake_raises_and_makes_nothing(tmp_path, monkeypatch, arguments, options, error, cure):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=cure):
        sl.attach(*arguments, **options)
    assert not list(tmp_path.iterdir())
