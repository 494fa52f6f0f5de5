"""One script, run with the real W&B offline and with the drop-in."""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from compat.stored_points import points
from loggers.services.conftest import _in_a_folder_of_its_own, _stop_wandb  # noqa: F401

import steplog as sl
from steplog import compat
from steplog.loggers.services import wandb_history

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
SPREAD = np.random.default_rng(1).normal(size=500)


def script(wandb):
    """Returns what a script can see of its run."""
    seen = []
    config = argparse.Namespace(lr=0.1, model={"depth": 2})
    quiet = wandb.Settings(console="off", silent=True)
    run = wandb.init(project="p", id="x", name="n", tags=["a"], config=config, settings=quiet)
    wandb.config.update({"seed": 3})
    wandb.config.batch = 8
    run.tags += ("b",)
    wandb.define_metric("val/*", step_metric="epoch")
    wandb.define_metric("acc", summary="max")

    def log(*arguments, **options):
        wandb.log(*arguments, **options)
        seen.append(wandb.run.step)

    log({"loss": torch.tensor(2.5, requires_grad=True), "count": np.int64(7), "none": None})
    seen.append(wandb.summary["_step"])
    log({"held": 1}, commit=False)
    log({"held": 2, "opt": {"lr": 0.5, "beta": {"one": 0.9}}})
    log({"loss": 2}, step=5)
    log({"loss": 3, "flag": True}, step=5)
    log({"loss": 4}, step=3)
    log({"text": "hello", "one": np.array([2.0]), "few": np.arange(3), "list": [1, 2.5]})
    log({})
    log({"loss": math.inf, "epoch": 1, "acc": 3}, step=9, commit=True)
    log({"loss": 7}, step=9)
    log({"val/loss": 0.25, "acc": 1, "_step": 77})
    log({"spread": wandb.Histogram(SPREAD), "many": torch.tensor(SPREAD)})
    log({"bins": wandb.Histogram(np_histogram=np.histogram(SPREAD, 5))})
    chw = torch.tensor(PIXELS).permute(2, 0, 1)
    log({"array": wandb.Image(PIXELS, caption="c"), "tensor": wandb.Image(chw)})
    log({"unended": 1}, commit=False)
    run.summary["best"] = 4
    summary = wandb.summary
    seen += [summary["best"], summary["held"], summary["acc"]["max"], summary["opt"]["lr"]]
    wandb.config.update(
        {"data": Path("/data"), "betas": (0.9, 0.99), "device": torch.device("cpu")}
    )
    seen += [
        summary.get("nothing", 5),
        dict(wandb.config),
        wandb.config.lr,
        run.tags,
    ]
    seen += [run.id, run.name, run.project, run.resumed, run.disabled]
    wandb.finish()
    return [*seen, wandb.run], run.dir


def flat(row):
    """Under the names that W&B shows. A dict with a `_type` is a picture or a histogram."""
    for key, value in row.items():
        if isinstance(value, dict) and "_type" not in value:
            yield from ((f"{key}.{name}", inner) for name, inner in flat(value))
        else:
            yield key, value


def test_the_script_sees_the_same_and_stores_the_same():
    import wandb

    (seen, files), (ours_seen, folder) = script(wandb), script(compat.wandb)
    assert ours_seen == seen

    theirs, ours = defaultdict(dict), points(folder)
    for row in wandb_history.offline({Path()}, "x", {}):
        for name, value in flat(row):
            if not name.startswith("_") and value is not None:
                theirs[name][row["_step"]] = value
    assert ours.pop("summary/best") == {14: 4}
    assert {name: list(steps) for name, steps in ours.items()} == {
        name: list(steps) for name, steps in theirs.items()
    }
    for name, series in theirs.items():
        for step, value in series.items():
            mine = ours[name][step]
            if isinstance(mine, sl.Histogram):
                assert list(mine.counts) == value["values"]
                assert mine.edges == pytest.approx(value["bins"])
            elif isinstance(mine, sl.Image):
                [file] = Path(files).rglob(f"{name}_*.png")
                assert np.array_equal(mine.to_numpy(), PIL.Image.open(file))
            else:
                assert mine == (str(value) if isinstance(mine, str) else float(value)), name
    stored = sl.open_run(folder)
    assert (stored.name, stored.tags, stored.status) == ("n", ["a", "b"], "finished")
    given = {"lr": 0.1, "model": {"depth": 2}, "seed": 3, "batch": 8}
    assert stored.config == given | {"data": "/data", "betas": [0.9, 0.99], "device": "cpu"}
