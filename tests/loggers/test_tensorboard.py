import json
import math
import re
import subprocess
import sys
import urllib.error
import urllib.request
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from launch import until
from single import python
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.util.tensor_util import make_ndarray

import steplog as sl

PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


def scalars(folder):
    """As the Python server reads them."""
    reader = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    return {
        tag: [(each.step, make_ndarray(each.tensor_proto).item()) for each in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def open_run(folder, **options):
    return sl.Run(folder, loggers=[sl.TensorBoardLogger(**options)], health=False)


def train(run, steps, value):
    for _ in range(steps):
        sl.log_averaged("train/loss", value)
        run.step()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Killed in the middle of a record at step 6, resumed from 3, and evaluated at old steps."""
    folder = tmp_path_factory.mktemp("resumed")
    with open_run(folder) as run:
        train(run, 3, 1.0)
        run.write({"val": 1, "early": 1})
        state = run.state_dict()
        train(run, 3, 1.0)
    [first] = folder.glob("events.*")
    first.write_bytes(first.read_bytes()[:-5])
    first.rename(folder / "events.out.tfevents.9000000000.clock-ahead")
    with open_run(folder) as run:
        run.write({"early": 2})
        run.load_state_dict(state)
        train(run, 1, 2.0)
        run.write({"val": 2, "note": "hi", "spread": sl.Histogram([0, 1, 3], [2, 5])})
        run.write({"picture": sl.Image(PIXELS)})
        run.write({"val": 9}, step=1)
    with open_run(folder) as run:
        run.write({"val": 9, "test": 3}, step=2)
    return folder


@pytest.mark.parametrize("load_fast", ["true", "false"], ids=["rust", "python"])
def test_a_real_server_shows_a_resumed_run_as_one_line(resumed, load_fast, tmp_path):
    options = f"--host=127.0.0.1 --port=0 --load_fast={load_fast} --logdir={resumed}".split()
    log = tmp_path / "log"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route):
        try:
            with direct.open(f"{url}/data/plugin/{route}", timeout=30) as response:
                return response.read()
        except urllib.error.HTTPError:  # Not loaded yet.
            return b"[]"

    def points(tag):
        return [tuple(p[1:]) for p in json.loads(get(f"scalars/scalars?run=.&tag={tag}"))]

    def address():
        assert server.poll() is None, log.read_text()
        return re.search(r"TensorBoard \S+ at (http://127.0.0.1:\d+)/", log.read_text())

    with log.open("w") as file:
        command = [sys.executable, "-m", "tensorboard.main", *options]
        server = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        until(address, 120)
        url = address()[1]
        until(lambda: points("test"))
        assert points("train/loss") == [(1, 1), (2, 1), (3, 1), (4, 2)]
        assert (points("val"), points("early")) == ([(3, 1), (4, 2)], [(3, 1)])
        assert json.loads(get("text/text?run=.&tag=note"))[0]["text"] == "<p>hi</p>"
        [(_, _, bins)] = json.loads(get("histograms/histograms?run=.&tag=spread"))
        assert bins == [[0, 1, 2], [1, 3, 5]]
        [picture] = json.loads(get("images/images?run=.&tag=picture"))
        assert get(f"images/individualImage?{picture['query']}") == sl.Image(PIXELS).to_png()
    finally:
        server.terminate()
        server.wait()


def test_a_fresh_start_hides_the_old_points_but_not_its_own_first_ones(tmp_path, caplog):
    for value, steps in ((1, 3), (2, 1)):
        with open_run(tmp_path) as run:
            run.write({"val": value, f"only{value}": 0})
            train(run, steps, value)
            run.write({"val": value})
    expected = {"val": [(0, 2), (1, 2)], "train/loss": [(1, 2)], "only1": [], "only2": [(0, 0)]}
    assert scalars(tmp_path) == expected
    assert "left out" not in caplog.text


def test_a_rewind_starts_a_new_file_and_a_step_back_is_reported(tmp_path, caplog):
    with open_run(tmp_path) as run:
        train(run, 3, 1)
        run.rewind(1)
        train(run, 1, 2)
        run.write({"val": 1})
        run.flush()
        run.write({"val": 9}, step=0)
    assert scalars(tmp_path) == {"train/loss": [(1, 1), (2, 2)], "val": [(2, 1)]}
    assert len(list(tmp_path.glob("events.*"))) == 2
    assert "left out 1 of the values, first of 'val'" in caplog.text


def test_a_row_of_any_numeric_types_is_one_event(tmp_path):
    values = [True, np.float16(0.5), np.array([[3]]), Decimal(4), Fraction(1, 4), -(10**400), 1e99]
    sl.TensorBoardLogger(tmp_path).log_metrics({f"{i}": v for i, v in enumerate(values)}, 7)
    [file] = tmp_path.iterdir()
    [event] = [e for e in LegacyEventFileLoader(str(file)).Load() if e.HasField("summary")]
    numbers = [value.simple_value for value in event.summary.value]
    assert (event.step, numbers) == (7, [1, 0.5, 3, 4, 0.25, -math.inf, math.inf])


def test_without_a_run_a_step_back_in_a_new_logger_is_a_resume(tmp_path):
    for value, steps in ((1, [1, 2, 3]), (2, [2])):
        logger = sl.TensorBoardLogger(tmp_path)
        for step in steps:
            logger.log_metrics({"a": value}, step)
    assert scalars(tmp_path) == {"a": [(1, 1), (2, 2)]}


def test_legacy_folders_hold_bare_tags(tmp_path):
    logger, trainer = sl.TensorBoardLogger(None, True), SimpleNamespace(model_dir=tmp_path)
    with logger.setup_writer(trainer, "eval"):
        logger.log_metrics({"accuracy": 1}, 5)
    logger.log_metrics({"train/loss": 2, "val/loss": 3, "loss": 4}, 5)
    assert scalars(tmp_path / "train") == {"loss": [(5, 2)], "loss_": [(5, 4)]}
    reader = event_accumulator.EventAccumulator(str(tmp_path / "eval")).Reload()
    assert {tag: reader.Scalars(tag)[0].value for tag in reader.Tags()["scalars"]} == {
        "accuracy": 1,
        "loss": 3,
    }


def test_it_needs_no_framework_and_names_its_extra(tmp_path):
    script = """
        import sys
        sys.modules.update(torch=None, tensorflow=None, tensorboard=None)
        import steplog as sl

        try:
            sl.TensorBoardLogger()
        except ImportError as error:
            print(error)
        del sys.modules["tensorboard"]
        sl.TensorBoardLogger("events").log_metrics({"a": 1}, 1)
    """
    assert "steplog[tensorboard]" in python(script, tmp_path).stdout
    assert scalars(tmp_path / "events") == {"a": [(1, 1)]}
