import json
import re
import shlex
import subprocess

import numpy as np
import pytest
import torch
from launch import script
from markdown_files import ROOT
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score

import steplog as sl

EPOCHS = 2
VAL_SIZE = 359


def accuracy_of(weights_file):
    """Scikit-learn's accuracy for the saved network, evaluated in NumPy on the unsplit set."""
    state = torch.load(weights_file, map_location="cpu", weights_only=True)
    w1, b1, w2, b2 = (tensor.numpy() for tensor in state.values())
    pixels, digits = load_digits(return_X_y=True)
    hidden = (pixels[-VAL_SIZE:] / 16 @ w1.T + b1).clip(min=0)
    return accuracy_score(digits[-VAL_SIZE:], (hidden @ w2.T + b2).argmax(axis=1))


def test_the_demo_on_two_ranks_stores_and_prints_the_accuracy_that_scikit_learn_finds(tmp_path):
    result = script(
        ROOT / "examples/digits.py", f"--epochs={EPOCHS}", nproc=2, env={"STEPLOG_DIR": tmp_path}
    )
    assert result.returncode == 0, result.stderr

    (weights_file,) = tmp_path.glob("*/weights.pt")
    expected = accuracy_of(weights_file)
    assert 0.5 < expected < 1  # It learned, and there are misses for a wrong weight to show in.

    run = sl.open_run(weights_file.parent)
    assert run.status == "finished"
    assert run.series("val/accuracy").values[-1] == pytest.approx(expected, abs=1e-12)
    assert run.series("val/samples").values.tolist() == [VAL_SIZE] * EPOCHS
    assert run.series("train/samples").values[-1] == EPOCHS * (1797 - VAL_SIZE)

    printed = re.findall(r"(\S+)  (steplog|scikit-learn),", result.stdout)
    assert printed == [(f"{expected:.6f}", "steplog"), (f"{expected:.6f}", "scikit-learn")]
    before, _, command = result.stdout.rpartition("\nTo see its charts, run: ")
    assert before.endswith(f"{run}\n")
    *program, verb, folder = shlex.split(command)
    assert verb == "view"
    shown = subprocess.run([*program, "show", "--json", folder], capture_output=True, check=True)
    assert json.loads(shown.stdout)["path"] == run.path
    assert "\x1b" not in result.stdout


def test_the_diagnosis_names_the_flipped_bit_and_its_fork_trains_on(tmp_path):
    result = script(ROOT / "examples/diagnose.py", f"--dir={tmp_path}", nproc=2)
    assert result.returncode == 0, result.stderr
    _, of_broken, of_fork, difference = result.stdout.split("\n$ steplog ")

    verdict, finding = of_broken.splitlines()[1:3]
    assert "is not healthy" in verdict
    assert all(part in finding for part in ["step 123", "rank 1", '"blocks.1.linear1"'])
    assert "is healthy" in of_fork
    assert re.search(r"step 123 +nan +[\d.]+ +train/loss", difference)
    for page in ["README.md", "docs/diagnosing.md"]:
        assert finding.split() == quoted_finding(page, len(finding.split()))

    broken, fork = sl.open_run(tmp_path / "broken"), sl.open_run(tmp_path / "fork")
    before, after = broken.series("train/loss").values, fork.series("train/loss").values
    assert (fork.parent.step, len(after)) == (100, 150)
    assert after[:122].tolist() == before[:122].tolist()
    assert np.isnan(before[122:]).all()
    assert after[122:].mean() < after[50:100].mean()
    assert fork.series("train/tokens").values[-1] == 150 * 2 * 8 * 64


def quoted_finding(page, words):
    """The words that follow the first verdict on a page, however its lines are broken."""
    after = (ROOT / page).read_text("utf-8").partition("broken is not healthy")[2]
    return after.partition("\n")[2].split()[:words]
