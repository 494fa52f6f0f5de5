"""pickles-1.pkl was made by the first release, and every later one must load it. Never remake it.

Its series and log lines are those of v1/run, which its stored images name by that relative path.
"""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from single import python

import steplog as sl
from steplog.store.format.schema import Event, NewerFormatError

HERE = Path(__file__).parent


@pytest.fixture
def old(monkeypatch):
    monkeypatch.chdir(HERE)
    return pickle.loads((HERE / "pickles-1.pkl").read_bytes())


def comparable(value):
    return (value.caption, value.to_numpy().tolist()) if isinstance(value, sl.Image) else value


def test_values_equal_fresh_ones(old):
    assert old["histogram"] == sl.Histogram([0, 1, 2], [3, 4], 5.5, 1)
    assert comparable(old["image"]) == ("a cat", [[0, 1], [128, 255]])


def test_what_a_reader_returned_equals_what_it_returns(old):
    run = sl.open_run("v1/run")
    assert list(old["series"]) == run.names()
    for name, series in old["series"].items():
        fresh = run.series(name)
        assert (type(series), vars(series).keys()) == (type(fresh), vars(fresh).keys())
        for field, value in vars(fresh).items():
            if field == "values" and value.dtype == object:
                assert list(map(comparable, series.values)) == list(map(comparable, value))
            else:
                assert_array_equal(getattr(series, field), value, strict=True)
    assert old["logs"] == run.logs()
    assert old["event"] == Event(1.5, 2, "stall", "rank 1 is behind", (1,), stacks={1: "in load"})
    assert isinstance(old["error"], NewerFormatError)


def test_public_classes_are_found_under_their_old_modules(old):
    assert old["names"] == {name: getattr(sl, name) for name in old["names"]}


def test_a_pickle_loads_where_steplog_was_not_imported_yet():
    script = """
        import pickle
        print(pickle.loads(b"csteplog.store.histogram\\nHistogram\\n.").__name__)
        print(pickle.load(open("pickles-1.pkl", "rb"))["series"]["loss"])
    """
    assert python(script, HERE).stdout == "Histogram\nSeries('loss', 4 points, steps 2 to 8)\n"
