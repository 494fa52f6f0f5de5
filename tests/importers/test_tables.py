"""Tables that hold several runs, and those of tools that need more than the general rules."""

import json
from datetime import datetime

import pytest

import steplog as sl
from steplog.cli.importing import import_
from steplog.importers import SourceError, convert, find_sources
from steplog.importers.text import runs, sweeps


@pytest.fixture
def load(tmp_path):
    """From the texts of files, by name, to the runs in their folder, by name."""

    def load(files, **options):
        (folder := tmp_path / "logs").mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        load.results = {
            source.name: convert(source, tmp_path / "runs" / source.name, **options)
            for source in find_sources(folder, options.get("step"))
        }
        return {name: sl.open_run(result.dest) for name, result in load.results.items()}

    return load


def curves(run):
    each = {name: run.series(name) for name in run.names()}
    return {n: dict(zip(s.steps.tolist(), list(s.values), strict=True)) for n, s in each.items()}


def as_csv(rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("order", ["run", "epoch"])
@pytest.mark.parametrize(("name", "write"), [("results.csv", as_csv), ("log.jsonl", as_lines)])
def test_a_column_that_names_the_run_gives_runs_with_their_config(load, name, write, order):
    rows = [
        {"run": r, "epoch": e, "loss": r + e / 4, "lr": r / 8, "amp": r == 2, "optim": "sgd"}
        | ({"test": r} if e == 3 else {})
        for r in (1, 2, 3)
        for e in (1, 2, 3)
    ]
    found = load({name: write(sorted(rows, key=lambda row: row[order]))})
    assert list(found) == ["run=1", "run=2", "run=3"]
    for r, run in enumerate(found.values(), 1):
        assert curves(run) == {"loss": {e: r + e / 4 for e in (1, 2, 3)}, "test": {3: r}}
        assert run.config == {"run": r, "lr": r / 8, "amp": r == 2, "optim": "sgd"}
        assert (run.attempts, type(run.config["amp"])) == ([1], bool)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "model,seed,step,loss\n"
            + "".join(f"{m},{s},{i},{i}\n" for m in "ab" for s in (0, 1) for i in (1, 2)),
            {name: [1, 2] for name in ("a,seed=0", "a,seed=1", "b,seed=0", "b,seed=1")},
        ),
        ("run,step,loss\nNone,1,1\n,2,2\n../b,1,3\n,2,4\n", {"None": [1, 2], "_b": [3, 4]}),
        ("run,step,loss\n1.1,1,1\n1.10,1,2\n", {"run=1.1": [1], "run=1.10": [2]}),
        ("Run ID,step,loss\na,1,1\na,2,2\nb,3,3\nb,4,4\n", {"a": [1, 2], "b": [3, 4]}),
        ("run,tag,step,value\na,loss,1,1\na,loss,2,1\nb,loss,1,3\n", {"a": [1, 1], "b": [3]}),
        ("run,step,loss\na,1,1\na,2,1\nb,1,3\nb,2,3\n", {"a": [1, 1], "b": [3, 3]}),
        ("run,step,loss\n-,-,-\na,1,1\nb,1,2\n", {"a": [1], "b": [2]}),
        ("Name,epoch,loss\nfox,9,1\nowl,9,2\n", {"fox": [1], "owl": [2]}),
        ("run,step,loss\na,1,1\nb,1,2\nTotal,2,3\n", {"a": [1], "b": [2]}),
        ("run,step,loss\n\u00e9,1,1\ne\u0301,2,2\nb,1,3\n", {"\u00e9": [1, 2], "b": [3]}),
        ("step,rank,loss\n1,0,1\n2,0,2\n1,1,3\n2,1,4\n", {"rank=0": [1, 2], "rank=1": [3, 4]}),
        ("trial,step,loss\n1,1,1\n2,2,2\n3,3,3\n", {"logs": [1, 2, 3]}),
        ("seed,step,loss\n7,1,1\n7,2,2\n8,3,3\n8,4,4\n", {"logs": [1, 2, 3, 4]}),
        ("seed,step,loss\n5,1,1\n6,1,2\n7,2,3\n8,2,4\n", {"logs": [2, 4]}),
    ],
)
def test_runs_are_told_apart_only_by_a_column_that_names_them(load, text, expected):
    found = load({"results.csv": text})
    assert {name: run.series("loss").values.tolist() for name, run in found.items()} == expected


def test_a_long_sweep_is_read_once_for_all_its_runs(load, monkeypatch):
    reads, read_text = [], runs.read_text
    monkeypatch.setattr(runs, "read_text", lambda *given: reads.append(1) or read_text(*given))
    rows = (f"{run},{step},{step / 7}\n" for run in range(8) for step in range(2000))
    found = load({"results.csv": "seed,step,loss\n" + "".join(rows)})
    assert [len(run.series("loss").steps) for run in found.values()] == [2000] * 8
    assert len(reads) == 2  # To find the runs, and to convert them.


def test_more_runs_than_the_limit_are_refused(load):
    rows = (f"{run},1,1\n" for run in range(sweeps.MAX_RUNS + 1))
    with pytest.raises(SourceError, match="'run' names more than the limit of 10,000 runs"):
        load({"results.csv": "run,step,loss\n" + "".join(rows)})


def test_stable_baselines_progress_is_by_timestep(load):
    text = "time/iterations,rollout/ep_rew_mean,time/total_timesteps\n1,-4.5,64\n2,,128\n"
    (run,) = load({"progress.csv": text}).values()
    assert curves(run) == {"time/iterations": {64: 1, 128: 2}, "rollout/ep_rew_mean": {64: -4.5}}


@pytest.mark.parametrize(
    "title",
    [
        '#{"t_start": 1800000000.25, "env_id": "Hop-v1"}',
        '"#{""t_start"": 1800000000.25"," ""env_id"": ""Hop-v1""}",,',
    ],
)
def test_a_monitors_episodes_end_at_the_sum_of_their_lengths(load, title):
    (run,) = load({"monitor.csv": f"{title}\nr,l,t,won\n-1.5,10,2,False\n8,7,3.5,True\n"}).values()
    assert curves(run) == {"r": {10: -1.5, 17: 8}, "l": {10: 10, 17: 7}, "won": {10: 0, 17: 1}}
    assert run.series("r").times.tolist() == [1800000002.25, 1800000003.75]
    assert (run.config, load.results["logs"].skipped) == ({"env_id": "Hop-v1"}, ())


def test_rllibs_config_is_no_series_unless_it_changes(load):
    def config(i):
        model = {"layers": [64, 64], "width": [8], "custom": None, "options": {}}
        return {"lr": 1 / i, "gamma": 0.99, "env": "Hop-v1", "seed": "7", "model": model}

    rows = [
        {"env_runners": {"return": 5 * i, "hist_stats": {"lengths": [3] * i}}, "epoch": i / 3}
        | {"training_iteration": i, "timestamp": 1_800_000_000 + i, "date": "2027-01-15_08-00-00"}
        | {"pid": 5, "hostname": "node", "config": config(i)}
        for i in (1, 2)
    ]
    (run,) = load({"result.json": as_lines(rows)}).values()
    assert run.config == config(2)
    assert run.names() == ["env_runners/return", "epoch", "config/lr"]
    assert curves(run)["env_runners/return"] == {1: 5, 2: 10}
    assert run.series("epoch").times.tolist() == [1_800_000_001, 1_800_000_002]


def test_mmengines_validation_times_do_not_cover_those_of_training(load):
    rows = [{"data_time": 2, "iter": step, "step": step} for step in (1, 2)]
    rows.append({"accuracy": 9, "data_time": 5, "step": 1})
    (run,) = load({"scalars.json": as_lines(rows)}).values()
    assert (curves(run)["data_time"], curves(run)["val/data_time"]) == ({1: 2, 2: 2}, {1: 5})


def wandb_chart(axis, columns, rows):
    header = [axis, *(name + end for name in columns for end in ("", "__MIN", "__MAX"))]
    return "\n".join(",".join(f'"{cell}"' for cell in row) for row in [header, *rows])


def test_a_chart_from_wandb_gives_each_run_with_its_range(load):
    columns = ["Group: a - b/c - val/loss", "fox - val/loss", "fox - acc", "fox - val/loss"]
    rows = [[0, 2, 1, 4, 3, 3, 3, "", "", "", 7, 7, 7], [5, 1, 1, 1, "", "", "", 9, 8, 9, 6, 6, 6]]
    found = load({"chart.csv": wandb_chart("Step", columns, rows)})
    assert {name: curves(run) for name, run in found.items()} == {
        "chart/Group_ a - b_c": {"val/loss": {0: 2, 5: 1}},
        "chart/fox": {"val/loss": {0: 3}, "acc": {5: 9}},
        "chart/fox (2)": {"val/loss": {0: 7, 5: 6}},
    }
    group = found["chart/Group_ a - b_c"].series("val/loss")
    assert (group.low.tolist(), group.high.tolist()) == ([1, 1], [4, 1])


@pytest.mark.parametrize(
    ("axis", "at", "steps"),
    [("tokens", [10, 20], [10, 20]), ("Relative Time (Process)", [0.5, 1.5], [3, 4])],
)
def test_a_charts_axis_is_the_step_if_it_counts(load, axis, at, steps):
    rows = [[at[0], 3, 3, 3, 2, 2, 2], [at[1], 4, 4, 4, 1, 1, 1]]
    found = load({"chart.csv": wandb_chart(axis, ["fox - _step", "fox - loss"], rows)})
    assert found["chart/fox"].series("loss").steps.tolist() == steps


def test_downloads_from_tensorboard_are_the_series_of_their_runs(load):
    def chart(*points):
        return "Wall time,Step,Value\n" + "".join(f"{18e8 + t},{s},{t}\n" for t, s in points)

    found = load(
        {
            "run-v_1-tag-Loss_train.csv": chart((0, 0), (1, 1), (2, 2), (3, 3), (9, 2)),
            "run-v_1-tag-top-1.csv": chart((1.5, 1), (2.5, 2), (3.5, 3), (9.5, 2)),
            "run_old,tag_loss.csv": chart((0, 0)),
            "run_old,tag_acc.csv": "Wall time,Step,Value,Remark\n1800000001,4,2,best\n",
            "accuracy.csv": chart((0, 0)),
        }
    )
    assert {name: curves(run) for name, run in found.items()} == {
        "accuracy": {"accuracy": {0: 0}},
        "old": {"loss": {0: 0}, "acc": {4: 2}, "Remark": {4: "best"}},
        "v_1": {"Loss_train": {0: 0, 1: 1, 2: 9}, "top-1": {1: 1.5, 2: 9.5}},
    }


@pytest.mark.parametrize("name", ["time", "Timestamp", "date"])
def test_a_spreadsheets_serial_dates_are_times(load, name):
    (run,) = load({"a.csv": f"step,{name},loss\n1,45356.5,2\n2,45357.25,1\n"}).values()
    expected = [datetime(2024, 3, 5, 12).timestamp(), datetime(2024, 3, 6, 6).timestamp()]
    assert (run.names(), run.series("loss").times.tolist()) == (["loss"], expected)
    assert "serial dates" in load.results["a"].notes[0]


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%d %b %Y %H:%M"]
)
def test_dates_as_a_spreadsheet_shows_them_are_times(load, form):
    dates = [datetime(2024, 3, 5, 14, 30), datetime(2024, 3, 13, 9)]
    rows = [{"step": i, "time": date.strftime(form), "loss": 1} for i, date in enumerate(dates)]
    (run,) = load({"a.csv": as_csv(rows)}).values()
    assert run.series("loss").times.tolist() == [date.timestamp() for date in dates]


def test_a_date_that_reads_two_ways_stays_text_with_a_note(load):
    (run,) = load({"a.csv": "step,time,loss\n1,05/03/2024 14:30,1\n"}).values()
    assert curves(run)["time"] == {1: "05/03/2024 14:30"}
    assert "days from its months" in load.results["a"].notes[0]


def test_durations_of_that_size_stay_a_series_with_a_note(load):
    (run,) = load({"a.csv": "step,time\n1,45356.5\n2,45012\n"}).values()
    assert curves(run) == {"time": {1: 45356.5, 2: 45012}}
    assert "serial dates" in load.results["a"].notes[0]


def test_prose_settings_and_data_sets_are_no_logs(load):
    found = load(
        {
            "notes.txt": "First, step, then turn.\nAfter that, rest, and go on.\n",
            "console.log": "epoch, 1, loss, 0.5\nepoch, 2, loss, 0.25\n",
            "all_results.json": json.dumps({"epoch": 3.0, "loss": 0.5}, indent=2) + "\n",
            "summary.json": json.dumps({"_step": 3, "loss": 0.5}),
            "recipe.json": json.dumps([{"step": 1, "do": "stir"}, {"step": 2, "do": "bake"}]),
            "list.json": json.dumps([{"step": 1, "a": 0.5}, {"step": 2, "a": 0.25}], indent=2),
            "begun.txt": json.dumps({"step": 1, "a": 0.5}) + "\n",
            "one.jsonl": json.dumps({"step": 1, "a": 0.5}),
        }
    )
    assert list(found) == ["begun", "list", "one"]


def test_a_search_finds_logs_by_the_step_that_is_named(load):
    rows = [{"round": 4, "loss": 2}, {"round": 5, "loss": 1}]
    found = load({"a.csv": as_csv(rows), "b.json": as_lines(rows)}, step="round")
    assert [curves(run) for run in found.values()] == [{"loss": {4: 2, 5: 1}}] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("episode,loss\n10,1\n20,2\n", {10: 1, 20: 2}),
        ("Generation,loss\n1,1\n2,2\n", {1: 1, 2: 2}),
        ("episode,steps,loss\n1,20,1\n2,9,2\n3,20,3\n", {1: 1, 2: 2, 3: 3}),
        ("episode,steps,loss\n1,20,1\n2,29,2\n3,49,3\n", {20: 1, 29: 2, 49: 3}),
        ("episode,step,loss\n1,0,1\n1,1,2\n2,0,3\n2,1,4\n", {0: 1, 1: 2, 2: 3, 3: 4}),
        ("round,epoch,loss\n1,1,1\n1,2,2\n2,1,3\n2,2,4\n", {1: 1, 2: 2, 3: 3, 4: 4}),
        ("Epoch,Batch,loss\n0,0,1\n0,1,2\n1,0,3\n1,1,4\n", {0: 1, 1: 2, 2: 3, 3: 4}),
        ("epoch,batch,loss\n1/2,1/2,1\n1/2,2/2,2\n2/2,1/2,3\n", {1: 1, 2: 2, 3: 3}),
        ("epoch,batch,loss\n1,32,1\n2,64,2\n", {1: 1, 2: 2}),
        ("epoch,loss\n1/10,1\n2/10,2\n", {1: 1, 2: 2}),
        ("epoch,step,lr,loss\n1,5,1,\n1,,,1\n2,9,1,\n2,,,2\n", {5: 1, 9: 2}),
        (",loss,acc,val_loss,val_acc,lr\n0,1,0,0,0,1\n1,2,0,0,0,1\n", {0: 1, 1: 2}),
        ("loss,val_loss,val_f1\n1,0,0\n2,0,0\n", {0: 1, 1: 2}),
        ("variable,step,value\nloss,1,1\nloss,2,2\nacc,1,0\nacc,2,0\n", {1: 1, 2: 2}),
    ],
)
def test_every_row_of_a_hand_made_log_gets_a_step(load, text, expected):
    (run,) = load({"log.csv": text}).values()
    assert (run.attempts, curves(run)["loss"]) == ([1], expected)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("epochs", [{}, {"epoch": [0, 1]}])
def test_an_object_of_lists_is_a_table(load, epochs, indent):
    history = {"loss": [1.5, 0.5], "val_loss": [2.5]} | epochs
    files = {"history.json": history, "grid.json": {"lr": [0.5, 0.25], "epoch": [10, 20]}}
    (run,) = load({n: json.dumps(v, indent=indent) for n, v in files.items()}).values()
    assert curves(run) == {"loss": {0: 1.5, 1: 0.5}} | ({} if epochs else {"val_loss": {0: 2.5}})
    assert ("'val_loss'" in str(load.results["logs"].skipped)) == bool(epochs)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.csv", "lr,loss,val_loss\n1,1.5,1\n2,0.5,1\n"),
        ("log.csv", "My run\nnote,loss\na,1.5\nb,0.5\n"),
        ("log.csv", "loss\n1.5\n0.5\n"),
        ("log.txt", '{"loss": 1.5}\n{"loss": 0.5}\n'),
    ],
)
def test_rows_without_a_step_are_numbered_on_request(tmp_path, imported, name, text):
    (tmp_path / name).write_text(text)
    for source in (tmp_path, tmp_path / name):
        assert "--step row" in imported(source, code=1).said
        (run,) = imported(source, "--step", "row").runs.values()
        assert curves(run)["loss"] == {0: 1.5, 1: 0.5}


@pytest.mark.parametrize(("name", "write"), [("results.csv", as_csv), ("log.jsonl", as_lines)])
@pytest.mark.parametrize("epochs", [2, 1000])
def test_settings_that_change_where_the_step_starts_over_name_runs(load, name, write, epochs):
    grid = [(width, lr) for width in (8, 16, 32) for lr in (0.5, 1e-05)]
    rows = [
        {"width": width, "epoch": e, "loss": width + e, "lr": lr}
        for width, lr in grid
        for e in range(epochs)
    ]
    found = load({name: write(rows)})
    assert set(found) == {f"width={width},lr={lr}" for width, lr in grid}
    for run in found.values():
        assert curves(run) == {"loss": {e: run.config["width"] + e for e in range(epochs)}}


@pytest.mark.parametrize(
    "text",
    [
        "lr,epoch,loss\n4,0,1\n2,1,2\n4,0,3\n2,1,4\n",  # A schedule.
        "lr,epoch,loss\n4,0,3\n4,1,0\n4,2,0\n2,1,4\n",  # A resume.
        "epoch,acc,loss\n0,0,1\n1,0,2\n0,1,3\n1,1,4\n",  # A metric that is stuck.
        "acc,epoch,loss\n,0,1\n7,1,2\n,0,3\n8,1,4\n",  # A result at each job's end.
    ],
)
def test_other_changes_at_a_restart_name_no_runs(load, text):
    (run,) = load({"log.csv": text}).values()
    assert (run.attempts, curves(run)["loss"]) == ([1, 2], {0: 3, 1: 4})


def test_a_search_takes_no_data_set_with_rounds_for_a_log(load):
    rows = [{"round": 1, "goals": 2}, {"round": 2, "goals": 0}]
    files = {"cup.csv": as_csv(rows), "cup.jsonl": as_lines(rows), "a.csv": "round,loss\n1,2\n"}
    assert list(load(files)) == ["a"]


def test_what_holds_for_a_whole_file_is_said_once(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("run,epoch,loss\na,1,1\na,2,2\nb,1,3\nb,2,4\n")
    import_(str(tmp_path / "a.csv"), str(tmp_path / "runs"))
    said = capsys.readouterr().out
    assert [said.count(text) for text in ("2 scalars", "holds 2 runs", "step is")] == [2, 1, 1]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1,warmup 2,warmup 3,full 4,full", {"loss": [1, 2, 3, 4]}),
        ("1,warmup 2,full 3,full 1,warmup 2,full ,full", {"loss": [1, 2]}),
        ("1,head 2,head 1,full 2,full", {"head/loss": [1, 2], "full/loss": [1, 2]}),
        ("1,actor 2,critic 3,actor", {"actor/loss": [1, 3], "critic/loss": [2]}),
        ("1,train 2,train 3,Test", {"train/loss": [1, 2], "Test/loss": [3]}),
    ],
)
def test_a_phase_splits_a_curve_only_if_it_tells_splits_apart(load, rows, expected):
    text = "step,phase,loss\n" + "".join(f"{row},1\n" for row in rows.split())
    (run,) = load({"log.csv": text}).values()
    assert {name: list(own) for name, own in curves(run).items() if name != "phase"} == expected


def test_a_split_counts_beside_a_phase(load):
    rows = [
        {"step": step, "phase": phase, "mode": mode, "loss": step}
        for step, phase in enumerate(["warmup", "full"])
        for mode in ("train", "val")
    ]
    (run,) = load({"log.csv": as_csv(rows)}).values()
    assert curves(run)["train/loss"] == curves(run)["val/loss"] == {0: 0, 1: 1}


@pytest.mark.parametrize(("write", "blank"), [(as_csv, ""), (as_csv, "NA"), (as_lines, None)])
@pytest.mark.parametrize("gap", [0, 3, 4, 5])
def test_an_empty_cell_of_a_swept_setting_takes_its_runs_value(load, write, blank, gap):
    rows = [{"epoch": e, "lr": lr, "loss": lr + e} for lr in (1, 2, 3) for e in range(3)]
    rows[gap]["lr"] = blank
    found = load({"log.txt": write(rows)})
    assert {name: (run.config, curves(run)) for name, run in found.items()} == {
        f"lr={lr}": ({"lr": lr}, {"loss": {e: lr + e for e in range(3)}}) for lr in (1, 2, 3)
    }


def test_a_run_without_the_swept_setting_is_one_of_its_own(load):
    rows = [{"epoch": e, "dropout": p, "loss": 1} for p in (0.1, "", 0.2) for e in range(2)]
    assert list(load({"log.csv": as_csv(rows)})) == ["dropout=0.1", "dropout=0.2", "dropout=None"]
