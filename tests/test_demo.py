import json
import re
import shlex
import subprocess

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
