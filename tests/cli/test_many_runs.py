"""Tags, notes, `--where`, and one table for a sweep."""

import io
import json
import math
import time

import pandas as pd
import pyarrow as pa
import pytest
from launch import until
from single import start

import steplog as sl


def described(path):
    run = sl.open_run(path)
    return run.tags, run.notes


def trained(path, resume=False, **options):
    with start(path, **options) as run:
        if resume:
            run.rewind(1)
        run.step()


@pytest.fixture
def sweep(store):
    """At step s the loss is lr * s + seed."""
    for lr in (1, 0.5):
        for seed in (0, 1):
            config = {"optim": {"lr": lr}, "seed": seed, "note": "=1+1"}
            series = {"loss": [lr * s + seed for s in (1, 2, 3)]}
            store(f"runs/lr{lr}/s{seed}", series | ({"run": ["hi"]} if seed else {}), config=config)


def test_tags_change_on_a_live_and_a_failed_run_whose_statuses_stay(cli, store):
    store("failed", {"a": [1]}, status="failed", error="Traceback")
    with start("live", tags=["base", "old"], notes="first") as run:
        run.step()
        run.flush()
        done = cli("tag", "live", "failed", "--add", "best", "--remove", "old", "--note", "a\nb")
        assert done.stdout == "live: base, best\n  a\n  b\nfailed: best\n  a\n  b\n"
        assert [sl.open_run(each).status for each in ("live", "failed")] == ["running", "failed"]
    assert described("live") == (["base", "best"], "a\nb")
    assert sl.open_run("failed").attempts == [1]
    cli("tag", "live", "--note", "")
    assert described("live") == (["base", "best"], None)


def test_a_requeued_job_undoes_no_edit_but_what_it_changes_counts(cli):
    trained("r", tags=["a", "b"], notes="given")
    cli("tag", "r", "--remove", "a", "--add", "best", "--note", "edited")
    trained("r", resume=True, tags=["a", "b"], notes="given")
    trained("r", resume=True)
    assert described("r") == (["b", "best"], "edited")
    trained("r", resume=True, tags="c", notes="new")
    assert described("r") == (["best", "c"], "new")
    with start("r", tags=["evaluated"], notes="aside") as evaluation:
        evaluation.write({"score": 1}, step=1)
    assert described("r") == (["best", "c", "evaluated"], "new")


def test_an_edit_from_a_machine_whose_clock_is_behind_still_counts(cli, monkeypatch):
    trained("r", tags=["a"])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1000.0)
        cli("tag", "r", "--remove", "a")
    assert described("r") == ([], None)


def test_edits_reach_the_mirror_and_can_be_made_at_a_url(cli, tmp_path):
    url = (tmp_path / "copy").as_uri()
    with start("r", {"mirror_every": 0.05}, mirror=url, tags=["a"]) as run:
        run.step()
        run.flush()
        cli("tag", "r", "--add", "b")
        until(lambda: described(url) == (["a", "b"], None))
    cli("tag", url, "--add", "c")
    trained("elsewhere", resume=True, mirror=url)
    assert described("elsewhere") == (["a", "b", "c"], None)


def test_a_mistake_changes_no_run(cli, sweep):
    assert "no folder" in cli("tag", "runs/lr1/s0", "typo", "--add", "x", code=1).stderr
    assert "holds 4 runs" in cli("tag", "runs", "--add", "x", code=1).stderr
    assert "one line" in cli("tag", "runs/lr1/s0", "--add", "a\nb", code=1).stderr
    assert described("runs/lr1/s0") == ([], None)
    for options in ({"tags": [3]}, {"tags": [""]}, {"notes": 3}, {"notes": "x" * 70_000}):
        with pytest.raises((TypeError, ValueError), match=r"^Run: .*(tag|notes)"):
            start("bad", **options)


def test_runs_are_also_chosen_by_name_or_by_a_filter(cli, sweep):
    trained("runs/project/kz4e8al9", name="baseline")
    cli("tag", "baseline", "--add", "x")
    assert described("runs/project/kz4e8al9") == (["x"], None)
    assert "2 runs are called s0" in cli("show", "s0", code=1).stderr
    done = cli("tag", "runs", "--where", "seed=1", "--add", "y")
    assert done.stdout == "runs/lr0.5/s1: y\nruns/lr1/s1: y\n"
    assert "No run passes" in cli("tag", "runs", "--where", "seed=7", "--add", "y", code=1).stderr


def test_a_damaged_edit_is_reported_and_the_others_count(cli, tmp_path):
    trained("r", tags=["a"])
    (tmp_path / "r/tags-00.json").write_text("{")
    with pytest.warns(RuntimeWarning, match="tags-00.json: the file is damaged"):
        assert described("r") == (["a"], None)


def test_ls_shows_tags_and_filters_as_the_page_does(cli, sweep):
    cli("tag", "runs/lr1/s1", "runs/lr0.5/s1", "--add", "best")
    header, row = cli("ls", "--where", "tag=best lr>0.7").stdout.splitlines()
    assert (header.split()[-1], row.split()[0], row.split()[-1]) == ("tags", "lr1/s1", "best")
    listed = json.loads(cli("ls", "-w", "seed=1", "-w", "finished", "--json").stdout)
    assert [run["tags"] for run in listed] == [["best"]] * 2
    assert "No run has the key 'sede'" in cli("ls", "--where", "sede=1", code=1).stderr
    assert "of 4 found" in cli("ls", "--where", "seed=7").stderr


def test_the_trainers_series_come_before_those_of_its_actors(cli):
    for actor in (10, 2, 1, 7, 4, 3, 5, 6, 8, 9):
        with sl.attach("r", f"actor/{actor}") as own:
            own.write({"return": actor}, step=0)
    with start("r", health=False) as run:
        sl.log_averaged("loss", 1)
        run.step()
    assert "min loss" in cli("ls", "r").stdout
    rows = [line.split()[0] for line in cli("show", "r").stdout.splitlines() if line.strip()]
    first = rows.index("loss")
    assert rows[first + 1 : first + 11] == [f"actor/{i}/return" for i in range(1, 11)]


def test_a_sweeps_table_gives_the_mean_over_seeds(sweep, tmp_path):
    table = sl.load_table("runs", "runs/lr1", names="lo*")
    own = ["run", "label", "step", "time", "name", "value"]
    assert table.column_names == [*own, "config.optim.lr", "config.seed", "config.note"]
    assert table.schema.field("config.optim.lr").type == pa.dictionary(pa.int32(), pa.float64())
    assert table["run"][0].as_py() == str(tmp_path / "runs/lr0.5/s0")
    means = table.to_pandas().groupby(["config.optim.lr", "step"], observed=True)["value"].mean()
    assert means.to_dict() == {(lr, s): lr * s + 0.5 for lr in (0.5, 1) for s in (1, 2, 3)}
    by_arrow = table.group_by("config.seed").aggregate([("value", "sum")]).to_pydict()
    assert sorted(by_arrow["value_sum"]) == [9, 15]
    assert sl.load_table(where="lr=1 seed=0")["label"].to_pylist() == ["lr1/s0"] * 3
    assert sl.load_table("runs", where="seed=7").shape == (0, 9)


def test_a_config_column_keeps_its_type_unless_the_types_are_mixed(store):
    given = {
        "flag": [True, False, None],
        "count": [2**63 - 1, 2**63 - 2, 1],
        "mixed": [0.5, "auto", True],
        "betas": [[0.9, 0.99], [0.9, 0.999], None],
        "clip": [1.0, math.nan, 2.0],
    }
    for i in range(3):
        config = {key: values[i] for key, values in given.items()} | {f"only{i}": i}
        store(f"runs/{i}", {"a": [0]}, config=config)
    assert sl.load_table("runs").to_pandas().shape == (3, 14)
    found = sl.load_table("runs").to_pydict()
    assert [found[f"config.{key}"] for key in (*given, "only1")] == [
        *(given["flag"], given["count"], ["0.5", "auto", "true"]),
        *(["[0.9, 0.99]", "[0.9, 0.999]", None], ["1.0", "NaN", "2.0"], [None, 1, None]),
    ]


def test_config_keys_take_no_memory_for_each_row():
    with start("r", config={f"key{i}": i for i in range(100)}, health=False) as run:
        for _ in range(1500):
            sl.log_dict({f"layer{i}": i for i in range(100)})
            run.step()
    table = sl.load_table("r")
    assert table["config.key7"].to_pylist() == [7] * 150_000
    assert table.get_total_buffer_size() < 2 * sl.open_run("r").table().get_total_buffer_size()


def test_load_table_names_a_mistake(sweep):
    with pytest.raises(FileNotFoundError, match="no run at or below typo"):
        sl.load_table("runs", "typo")
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        sl.load_table("runs", names=["los"])
    with pytest.raises(ValueError, match="No run has the key 'sede'"):
        sl.load_table("runs", where="sede=1")
    with pytest.raises(ValueError, match="'run' holds no numbers"):
        sl.load_table("runs", names="run")
    with pytest.raises(TypeError, match=r"pass \*paths"):
        sl.load_table(["runs"])


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_an_export_of_several_runs_is_one_table(cli, sweep, format):
    def exported(*options):
        data = io.BytesIO(cli("export", *options, "--format", format).stdout_bytes)
        if format == "jsonl":
            return pd.read_json(data, lines=True)
        return pd.read_csv(data) if format == "csv" else pd.read_parquet(data)

    long = exported("runs")
    loss = long[long["name"] == "loss"].astype({"config.optim.lr": float, "config.seed": int})
    assert len(loss) == 12
    assert (loss["value"] == loss["config.optim.lr"] * loss["step"] + loss["config.seed"]).all()
    assert long["text"].dropna().tolist() == ["hi"] * 2
    assert set(long["config.note"]) == {"'=1+1" if format == "csv" else "=1+1"}
    wide = exported("runs", "--where", "lr=1", "--wide")
    assert wide["label"].tolist() == ["lr1/s0"] * 3 + ["lr1/s1"] * 3
    assert wide["loss"].tolist() == [1, 2, 3, 2, 3, 4]
    assert wide["run_1"].notna().tolist() == [False] * 3 + [True, False, False]
    assert "No run passes" in cli("export", "runs", "--where", "lr=7", code=1).stderr
