import enum
import math

import numpy as np
import pytest
from single import Total, start, stored

import steplog as sl

BAD = {
    r"shape \(3,\).*mean": lambda: sl.log_averaged("bad", np.ones(3)),
    "got str '1'. Pass a real": lambda: sl.log_summed("bad", "1"),
    "got NoneType": lambda: sl.log_max("bad", None),
    "got complex": lambda: sl.log_min("bad", 1j),
    "got list": lambda: sl.log_last("bad", lambda: [1]),
    "too large.*logarithm": lambda: sl.log_summed("bad", 10**400),
    "0 or more, got -1": lambda: sl.log_averaged("bad", 1.0, weight=-1),
    "finite.*got inf": lambda: sl.log_averaged("bad", 1.0, weight=math.inf),
    "weight.*Pass one number": lambda: sl.log_std("bad", 1.0, weight=np.ones(2)),
    "round must be": lambda: sl.log_averaged("bad", 1.0, round=0.5),
    "reset must be": lambda: sl.log_averaged("bad", 1.0, reset="no"),
    "priority must be": lambda: sl.log_averaged("bad", 1.0, priority="high"),
    "log_dict.*got dict": lambda: sl.log_dict({"good": 9.0, "bad": {}}),
    "log_dict.*got str": lambda: sl.log_dict({"good": 9.0, "bad": lambda: "x"}),
    "log_event_start first": lambda: sl.log_event_end("bad"),
    "log_gathered.*object": lambda: sl.log_gathered("bad", [object()]),
    "log_distribution": lambda: sl.log_distribution("bad", "text"),
    "Pass the class": lambda: sl.log_meter("bad", Total(), value=1),
    "takes: value": lambda: sl.log_meter("bad", Total, valu=1),
    "could not convert": lambda: sl.log_meter("bad", Total, value="x"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_call_names_the_metric_and_logs_nothing(tmp_path, message):
    run = start(tmp_path)
    sl.log_averaged("good", 1.0)
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        BAD[message]()
    assert '("bad")' in str(caught.value)
    run.step()
    assert stored(run) == {"good": {1: 1}}


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_a_tensor_that_is_no_real_scalar_is_refused(tmp_path, library):
    module = pytest.importorskip(library)
    run = start(tmp_path)
    with pytest.raises(TypeError, match=r'log_dict\("bad"\).*shape \(32,\)'):
        sl.log_dict({"good": module.ones(1), "bad": module.ones(32)})
    with pytest.raises(TypeError, match=r'"bad".*complex'):
        sl.log_summed("bad", module.ones(1, dtype=module.complex64))
    sl.log_summed("good", 2)
    run.step()
    assert stored(run) == {"good": {1: 2}}


def in_group():
    with sl.group("val"):
        sl.log_averaged("x", 9.0)


@pytest.mark.parametrize(
    "again",
    [
        lambda run: sl.log_summed("val/x", 9),
        lambda run: sl.log_averaged("val/x", 9.0, reset=False),
        lambda run: sl.log_last("val/x", lambda: 9),
        lambda run: sl.log_meter("val/x", Total, value=lambda: 9),
        lambda run: run.write({"other": 9, "val/x": 9}),
        lambda run: in_group(),
    ],
)
def test_a_name_means_one_thing(tmp_path, again):
    run = start(tmp_path, log_every=10)
    sl.log_averaged("val/x", 1.0)
    with pytest.raises(ValueError, match=r'"val/x".*another name'):
        again(run)
    run.step(to=10)
    assert stored(run) == {"val/x": {10: 1}}


def test_any_text_is_a_name(tmp_path):
    names = ["../../x", " ", "a\nb", "\0", "\x1b[2J", '"\\', "损失📉", "$float", "step", "x" * 1024]
    names.append(enum.Enum("Name", {"loss": "loss"}, type=str).loss)
    run = start(tmp_path)
    for number, name in enumerate(names):
        sl.log_summed(name, number, reset=False)
    run.step()
    run.load_state_dict(run.state_dict())
    assert run.compute() == {name: number for number, name in enumerate(names)}
    assert stored(run) == {name: {1: number} for number, name in enumerate(names)}


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "empty"), ("x" * 1025, "1,024"), ("\udc80", "surrogate"), (1.5, "str"), ([], "str")],
    ids=["empty", "long", "surrogate", "number", "list"],
)
def test_what_cannot_be_a_name_is_refused_everywhere(tmp_path, name, message):
    run = start(tmp_path, log_every=10)
    for call in (
        lambda: sl.log_averaged(name, 1.0),
        lambda: sl.log_averaged(name, lambda: 1.0),
        lambda: sl.log_gathered(name, 1),
        lambda: sl.log_meter(name, Total, value=lambda: 1),
        lambda: sl.log_event_start(name),
        lambda: sl.group(name).__enter__(),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    run.step(to=10)
    assert stored(run) == {}


def test_the_number_of_names_is_limited(tmp_path):
    run = start(tmp_path)
    run.write({f"n{number}": 0 for number in range(99_999)})
    sl.log_summed("last", 1)
    with pytest.raises(ValueError, match=r'"more".*100,000 names'):
        sl.log_summed("more", 1)
    sl.log_summed("last", 1)
    run.step()
    assert run.compute() == {"last": 2}


@pytest.mark.parametrize(
    "bad",
    [
        {"dir": 3},
        {"dir": ""},
        {"name": 3},
        {"config": [1]},
        {"log_every": 0},
        {"loggers": [1]},
        {"timeout": 0},
    ],
)
def test_a_bad_run_argument_opens_nothing(tmp_path, bad):
    run = start(tmp_path / "good")
    with pytest.raises((TypeError, ValueError), match=f"Run: {next(iter(bad))} must"):
        sl.Run(**{"dir": tmp_path / "bad", **bad})
    sl.log_summed("n", 1)
    assert stored(run) == {"n": {1: 1}}
    assert not (tmp_path / "bad").exists()


def test_a_malformed_launcher_setting_opens_nothing(tmp_path, monkeypatch):
    run = start(tmp_path / "good")
    monkeypatch.setenv("RANK", "first")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK"):
        start(tmp_path / "bad")
    sl.log_summed("n", 1)
    assert stored(run) == {"n": {1: 1}}
