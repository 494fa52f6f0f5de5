import copy
import dataclasses
import io
import math
import os
import pickle
from pathlib import Path

import numpy as np
import omegaconf
import pandas as pd
import pytest
import torch
from compat.stored_points import points
from matplotlib.figure import Figure
from single import python

import steplog as sl
from steplog.compat import wandb


def train(values, **options):
    with wandb.init(project="p", **options) as run:
        for value in values:
            wandb.log({"loss": value})
    return run


def losses(run):
    return points(run.dir)["loss"]


def test_the_folder_holds_the_project_group_job_and_id(monkeypatch):
    def folder(**options):
        with wandb.init(**options) as run:
            return os.path.relpath(run.dir)

    assert folder(id="a") == "runs/uncategorized/a"
    assert folder(project="p", group="g", job_type="j", id="a", dir="out") == "out/runs/p/g/j/a"
    odd = [folder(project="..", id=id) for id in ("../a", "..-a", "attempt-0001")]
    assert [len(Path(each).parts) for each in odd] == [3, 3, 3]
    assert len(sl.list_runs("runs")) == 4
    for name, value in {"PROJECT": "e", "RUN_ID": "b", "TAGS": "x,y", "NOTES": "n"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("STEPLOG_DIR", "root")
    assert folder() == "root/e/b"
    assert (sl.open_run("root/e/b").tags, sl.open_run("root/e/b").notes) == (["x", "y"], "n")


@pytest.mark.parametrize("how", ["argument", "WANDB_MODE", "WANDB_DISABLED"])
def test_a_disabled_run_takes_every_call_and_leaves_no_trace(how, monkeypatch, capsys, caplog):
    monkeypatch.delenv("WANDB_MODE", raising=False)
    if how != "argument":
        monkeypatch.setenv(how, "disabled" if how == "WANDB_MODE" else "true")
    with wandb.init(mode="disabled" if how == "argument" else None, config={"lr": 1}) as run:
        wandb.config.seed = 2
        wandb.log({"loss": torch.ones((), requires_grad=True), "image": wandb.Image(np.eye(2))})
        wandb.summary["best"] = 3
        wandb.alert("a", "b")
        wandb.save("*.pt")
        assert (run.disabled, dict(run.config)) == (True, {"lr": 1, "seed": 2})
        assert (run.summary["loss"], run.summary["best"]) == (1, 3)
    assert (os.listdir(), capsys.readouterr(), caplog.text) == ([], ("", ""), "")


def test_a_resumed_run_goes_on_with_its_steps_config_name_and_summary():
    with wandb.init(project="p", group="g", name="n", tags=["t"], config={"a": 1, "b": 1}) as run:
        run.log({"loss": 5})
        run.log({"loss": 4})
        run.summary["best"] = 4
    with wandb.init(project="p", id=run.id, resume="must", config={"b": 2}) as run:
        assert (run.resumed, run.step, run.name, run.tags) == (True, 2, "n", ("t",))
        assert dict(run.summary) == {"loss": 4, "best": 4}
        assert len(range(run.summary["best"])) == 4
        assert run.summary["_step"] == run.step - 1
        run.log({"loss": 3})
    assert losses(run) == {0: 5, 1: 4, 2: 3}
    [stored] = sl.list_runs("runs")
    assert (stored.config, stored.name, stored.tags) == ({"a": 1, "b": 2}, "n", ["t"])


def test_a_resume_may_take_steps_again_or_rewind_and_an_id_alone_starts_afresh():
    train([1, 1, 1, 1], id="a")
    with wandb.init(project="p", id="a", resume="allow") as run:
        for step in (2, 3, 4):
            run.log({"loss": 2}, step=step)
    assert losses(run) == {0: 1, 1: 1, 2: 2, 3: 2, 4: 2}
    assert losses(train([3], resume_from="a?_step=1")) == {0: 1, 1: 1, 2: 3}
    assert losses(train([4, 4], id="a")) == {0: 4, 1: 4}


def test_an_automatic_resume_takes_up_only_a_run_that_did_not_finish():
    failed = wandb.init(project="p", resume=True)
    failed.log({"loss": 1})
    failed.finish(exit_code=1)
    assert sl.open_run(failed.dir).status == "failed"
    assert losses(train([2], resume=True)) == {0: 1, 1: 2}
    assert sl.open_run(failed.dir).status == "finished"
    assert losses(train([3], resume="auto")) == {0: 3}


def test_mistakes_raise_as_in_wandb():
    train([1], id="a")
    for call, words in [
        (lambda: wandb.log({"a": 1}), "Call wandb.init"),
        (lambda: wandb.config.lr, "Call wandb.init"),
        (lambda: train([], id="b", resume="must"), "has no run with the id 'b'"),
        (lambda: train([], id="a", resume="never"), "has this id"),
        (lambda: train([], mode="off"), "mode must be"),
        (lambda: train([]).log({"a": 1}), "is finished"),
    ]:
        with pytest.raises(wandb.Error, match=words):
            call()
    with wandb.init() as run, pytest.raises(TypeError, match="dict with str keys"):
        run.log({1: 2})
    assert not hasattr(wandb, "lgo")


def test_a_second_init_follows_reinit(caplog):
    first = wandb.init()
    assert wandb.init() is first
    assert "returns that run" in caplog.text
    beside = wandb.init(reinit="create_new")
    wandb.log({"loss": 1})
    beside.log({"loss": 2})
    third = wandb.init(reinit=True)
    assert wandb.run is third
    assert (losses(first), losses(beside)) == ({0: 1}, {0: 2})
    assert {sl.open_run(run.dir).status for run in (first, beside)} == {"finished"}


def test_a_config_comes_from_any_of_wandbs_sources_and_reads_back_as_plain_data():
    @dataclasses.dataclass
    class Options:
        device: torch.device
        api_key: str

    Path("config-defaults.yaml").write_text("depth:\n  desc: layers\n  value: 4\n")
    with wandb.init(config=Options(torch.device("cpu"), "0123abcd" * 5)) as run:
        wandb.config.update(omegaconf.OmegaConf.create({"a": 1, "b": "${a}", "c": "???"}))
        wandb.config.setdefaults({"a": 2, "d": 3})
        wandb.config["depth"] += 1
        assert (wandb.config.device, wandb.config.get("e")) == ("cpu", None)
        assert pickle.loads(pickle.dumps(wandb.config)).api_key == "0123abcd" * 5
        run.name, run.notes = "later", "why"
    stored = sl.open_run(run.dir)
    assert [stored.config[key] for key in ("depth", "a", "b", "d")] == [5, 1, 1, 3]
    assert "0123abcd" not in str(stored.config)
    assert (stored.name, stored.notes) == ("later", "why")


def test_tables_sounds_videos_and_lists_are_stored_as_they_were_when_logged():
    frames, samples = np.zeros((2, 3, 4, 5), np.uint8), np.linspace(-1, 1, 9)
    frames[1, 2] = 255
    table = wandb.Table(columns=["prompt", "reward"], data=[["a", 1.0]])
    with wandb.init() as run:
        table.add_data("b", torch.tensor(0.5))
        table.add_column("picture", [wandb.Image(np.eye(2)), None])
        video, audio = wandb.Video(frames, fps=2, format="mp4"), wandb.Audio(samples, 100, "c")
        frames[:], samples[:] = 0, 0
        run.log({"table": table, "video": video, "audio": audio, "figure": Figure((1, 1), dpi=9)})
        table.add_data("c", 0.0, None)
        run.log({"table": table, "frame": pd.DataFrame({"x": [1]}), "own": sl.Image(np.eye(3))})
        run.log({"file": wandb.Video(io.BytesIO(b"film"), format="mp4")})
        run.log({"images": [wandb.Image(np.eye(2), caption=label) for label in range(2)]})
    stored = points(run.dir)
    assert [len(each) for each in stored["table"].values()] == [2, 3]
    assert stored["table"][0].to_arrow()["reward"].to_pylist() == [1, 0.5]
    assert stored["video"][0].to_numpy()[:, 0, 0].tolist() == [[0, 0, 0], [0, 0, 255]]
    assert stored["audio"][0].to_numpy() == pytest.approx(np.linspace(-1, 1, 9), abs=1e-4)
    assert (stored["figure"][0].width, stored["own"][1].width, len(stored["frame"][1])) == (9, 3, 1)
    assert stored["file"][2].to_bytes() == b"film"
    assert [image.caption for image in stored["images"][3]] == ["0", "1"]


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.array([[0, 0.5, 1]]), [[0, 127, 255]]),
        (np.array([[-1, 0, math.nan]]), [[0, 127, 0]]),
        (np.array([[0, 99.0, 200]]), [[0, 99, 200]]),
        (torch.tensor([[[-2, 0, 2.0]]]), [[0, 127, 255]]),
        (torch.tensor([1.0, 0]).reshape(2, 1, 1, 1), [[255, 0]]),
    ],
)
def test_float_pixels_are_scaled_by_the_range_that_holds_them(pixels, expected):
    with wandb.init() as run:
        run.log({"image": wandb.Image(pixels)})
    assert points(run.dir)["image"][0].to_numpy().tolist() == expected


def test_what_has_no_counterpart_warns_once_and_the_script_goes_on(caplog):
    assert wandb.login(key="none")
    with wandb.init(save_code=True) as run:
        for step in range(2):
            artifact = wandb.Artifact("model", type="model")
            artifact.add_file("model.pt")
            artifact.metadata["step"] = step
            run.log_artifact(artifact).wait()
            wandb.save("*.pt")
            chart = wandb.plot.line(wandb.Table(["x", "y"], [[1, 2]]), "x", "y")
            matrix = wandb.plot.confusion_matrix(y_true=[0], preds=[0])
            masked = wandb.Image(np.eye(2), masks={"truth": {}})
            wandb.log({"chart": chart, "matrix": matrix, "masked": masked, "odd": object()})
            wandb.log({"html": wandb.Html("<b>"), "flat": wandb.Image(np.ones(3)), "loss": step})
    assert set(points(run.dir)) == {"chart", "masked", "loss"}
    names = ["Artifact", "log_artifact", "save", "plot.line", "plot.confusion_matrix"]
    for words in [*(f"wandb.{n} has" for n in names), "save_code", "masks", '"odd"', '"flat"']:
        assert caplog.text.count(words) == 1, words


def test_alerts_prints_and_the_first_nan_are_kept_and_nothing_is_drawn(capsys):
    with wandb.init() as run:
        for loss in (1, math.nan):
            wandb.log({"loss": loss})
        print("epoch 1")
        wandb.alert("Diverged", "loss is NaN", wandb.AlertLevel.ERROR)
    stored = sl.open_run(run.dir)
    lines = {(line.level, line.step, line.message) for line in stored.logs()}
    assert lines >= {("INFO", 1, "epoch 1"), ("ERROR", 1, "Diverged: loss is NaN")}
    assert [(event.kind, event.step) for event in stored.events()] == [("nonfinite", 1)]
    assert capsys.readouterr() == ("epoch 1\n", f"steplog: storing {run.dir}\n")


def test_a_deep_copy_logs_to_the_run_and_a_pickled_one_warns(caplog):
    with wandb.init(config={"lr": 1}) as run:
        copy.deepcopy([run])[0].log({"loss": 1})
        elsewhere, summary = pickle.loads(pickle.dumps([run, run.summary]))
        elsewhere.log({"loss": 2})
    assert (elsewhere.dir, elsewhere.config.lr, summary) == (run.dir, 1, {"loss": 1})
    assert losses(run) == {0: 1}
    assert "steplog.attach" in caplog.text


def test_a_nested_summary_and_wandbs_longer_names_work():
    def report(run: wandb.sdk.wandb_run.Run, model: wandb.Artifact | None = None):
        run.summary.update({"val": {"last": np.float32(1)}})
        run.summary["val"]["best"] = 2

    with wandb.init(id=wandb.sdk.lib.runid.generate_id()) as run:
        report(run)
    assert run.summary["val"] == {"last": 1, "best": 2}
    assert points(run.dir) == {"summary/val.last": {0: 1}, "summary/val.best": {0: 2}}


def test_a_resume_that_only_retakes_steps_replaces_them_and_ends_the_run():
    with wandb.init(id="x") as run:
        for step in range(6):
            run.log({"loss": step}, step=step)
        run.finish(exit_code=1)
    with wandb.init(id="x", resume="must") as run:
        run.log({"loss": 12}, step=2)
    assert sl.open_run(run.dir).status == "finished"
    with wandb.init(id="x", resume="must") as run:
        run.log({"parameters": 9})
        run.log({"loss": 23}, step=3, commit=True)
        run.log({"loss": 24})
    assert losses(run) == {0: 0, 1: 1, 2: 12, 3: 23, 4: 24, 5: 5}


def test_after_going_back_the_summary_is_that_of_the_step():
    with wandb.init(id="x") as run:
        for step in range(6):
            run.log({"loss": step} | ({"late": 1} if step > 3 else {}))
    with wandb.init(resume_from="x?_step=2") as run:
        assert dict(run.summary) == {"loss": 2}


def test_finish_in_an_exit_hook_knows_of_the_uncaught_exception(tmp_path):
    script = """
        import atexit
        from steplog.compat import wandb
        wandb.init(dir="hooked")
        atexit.register(wandb.finish)
        raise ValueError("broken")
    """
    python(script, tmp_path, code=1)
    [run] = sl.list_runs(tmp_path / "hooked")
    assert (run.status, run.error.splitlines()[-1]) == ("failed", "ValueError: broken")
