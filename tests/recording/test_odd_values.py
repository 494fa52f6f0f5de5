"""One odd value costs only itself."""

import enum
import functools
import math
from fractions import Fraction

import launch
import numpy as np
import PIL.Image
import pytest
from single import python, start, stored

import steplog as sl
from steplog.integrations.adapter import Adapter
from steplog.meters import AverageMeter, SummedMeter

DOUBLED = functools.reduce(lambda part, _: [part, part], range(30), [1])
PAST_A_LIMIT = {
    "500,000 values.*file": DOUBLED,
    "16,000,000 characters.*file": ["x" * 1_000_000] * 17,
    "integer may have 4,000 digits.*hex": 10**4000,
    "4,000 digits": {10**5000: 1},
    "key may have 4,096.*short key": {"k" * 4097: 1},
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_config_past_a_limit_is_refused_and_changes_nothing(tmp_path, message):
    run = start(tmp_path, config={"lr": 1})
    for call in (run.update_config, lambda config: start(tmp_path / "other", config=config)):
        with pytest.raises(ValueError, match=message) as caught:
            call({"lr": 2, "odd": PAST_A_LIMIT[message]})
        assert 'under "odd"' in str(caught.value)
    sl.log_summed("n", 1)
    assert stored(run) == {"n": {1: 1}}
    assert sl.open_run(tmp_path).config == {"lr": 1}


def test_the_limits_of_a_config_hold_for_all_its_updates_together(tmp_path):
    with start(tmp_path, config={"a": "x" * 9_000_000}) as run:
        with pytest.raises(ValueError, match="16,000,000"):
            run.update_config({"b": "x" * 9_000_000})
        run.update_config({"a": 1, "b": 2})
    assert sl.open_run(tmp_path).config == {"a": 1, "b": 2}


def test_a_frameworks_config_past_a_limit_only_warns(tmp_path, caplog):
    adapter = Adapter("test", tmp_path, "", {"loggers": []})
    run = adapter.open()
    adapter.configure({"odd": DOUBLED})
    sl.log_summed("n", 1)
    assert stored(run) == {"n": {1: 1}}
    assert "settings are not stored" in caplog.text


def test_a_large_real_config_is_stored_whole(tmp_path):
    labels = {str(number): f"kind of thing {number}" for number in range(22_000)}
    config = {"id2label": labels, "label2id": {v: int(k) for k, v in labels.items()}}
    config |= {"again": labels, "long": -(10**4000) + 1}
    start(tmp_path, config=config).close()
    assert sl.open_run(tmp_path).config == config


def test_odd_keys_subclasses_and_cycles_in_a_config_are_kept_as_plain_data(tmp_path):
    class Lazy(dict):
        def items(self):
            raise RuntimeError

    a, b = {}, {}
    a["b"], b["a"] = b, a
    kinds = {kind.__name__: type("Sub", (kind,), {})(2) for kind in (int, float, str)}
    config = {1: "int", "1": "str", (1, 2): 0, "\udc80": "\udc81", "a": a, "b": b, "lazy": Lazy()}
    start(tmp_path, config=config | kinds).close()
    assert sl.open_run(tmp_path).config == {
        "1_": "int",
        "1": "str",
        "(1, 2)": 0,
        "\\udc80": "\\udc81",
        "lazy": "{}",
        "a": {"b": {"a": "..."}},
        "b": {"a": {"b": "..."}},
        "int": 2,
        "float": 2,
        "str": "2",
    }


def test_a_write_past_a_limit_is_refused_and_one_at_it_travels_between_ranks(tmp_path):
    text = "\U0001f4c9" * 1_000_000
    refused = {
        "text may have 1,000,000.*file": text + "x",
        "caption may have 1,000,000": sl.Image([[0]], text + "x"),
        "100,000 bins.*log_distribution": sl.Histogram(range(100_002), [1] * 100_001),
        "counts must be below": sl.Histogram([0, 1], [1e30]),
        r"below 2\*\*63": sl.Histogram([], [], nonfinite=2**64),
        "too large": Fraction(10**400, 3),
    }

    def job(rank):
        with start(tmp_path) as run:
            for message, value in refused.items():
                with pytest.raises(ValueError, match=message):
                    run.write({"odd": value})
            if rank:
                word = enum.Enum("Word", {"a": "a"}, type=str).a
                run.write({"text": text, "word": word, "int": 2**999})
            sl.log_summed("n", 1)
            run.step()

    launch.ranks(2, job)
    run = sl.open_run(tmp_path)
    found = {name: run.series(name).values[0] for name in run.names() if "system/" not in name}
    assert found == {"text": text, "word": "a", "int": 2**999, "n": 2}


def test_a_long_line_is_cut_and_pushes_out_no_other(tmp_path):
    with start(tmp_path):
        sl.log("begin" + "x" * 20_000_000 + "end")
        sl.log("next")
    long, following = (record.message for record in sl.open_run(tmp_path).logs())
    assert (long[:5], long[-3:], following) == ("begin", "end", "next")
    assert f"{20_000_008 - 32_768:,} characters cut" in long


def computing(value):
    class Constant(sl.BaseMeter):
        def log(self):
            pass

        def merge(self, other_state):
            pass

        def compute(self):
            return value

    return Constant


@pytest.mark.parametrize(
    ("value", "kept", "warning"),
    [
        ({"\udce9": 1}, {"x/\\udce9": 1}, ""),
        ("\udce9", {"x": "\\udce9"}, ""),
        (2**1000, {"x": 2**1000}, ""),
        ([10**5000], {}, "a list"),
        (2**1024, {}, "too large"),
        ("x" * 1_000_001, {}, "too long"),
        (np.ma.masked, {}, "masked"),
        ({"a": 1, "b": 2**1024}, {"x/a": 1}, "too large"),
        ({"a": 1, "b": np.ma.masked}, {"x/a": 1}, "masked"),
        ({"a": 1, "k" * 1023: 2}, {"x/a": 1}, "shorter key"),
        ({"a": 1, 10**5000: 2}, {"x/a": 1}, "shorter key"),
        ({1: 1, "1": 2}, {"x/1": 1}, "another item"),
    ],
    ids=range(12),
)
def test_what_a_meter_computes_costs_no_other_value(tmp_path, caplog, value, kept, warning):
    run = start(tmp_path)
    for _ in range(2):
        sl.log_meter("x", computing(value))
        sl.log_summed("n", 1)
        run.step()
    run.load_state_dict(run.state_dict())
    assert run.compute()["n"] == 1
    assert stored(run) == {name: {1: each, 2: each} for name, each in (kept | {"n": 1}).items()}
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_masked_scalar_is_nan_and_a_masked_weight_leaves_its_value_out(tmp_path):
    run = start(tmp_path, health=False)
    hidden = np.ma.array([5], mask=True)
    sl.log_averaged("mean", hidden.mean())
    sl.log_summed("sum", hidden)
    sl.log_dict({"dict": hidden})
    run.write({"written": hidden}, step=1)
    sl.log_averaged("weighted", np.ma.array([3.0], mask=False))
    sl.log_averaged("weighted", 100.0, weight=hidden)
    run.step()
    found = stored(run)
    assert found.pop("weighted") == {1: 3}
    assert [math.isnan(points[1]) for points in found.values()] == [True] * 4
    total, mean = SummedMeter(), AverageMeter()
    total.log(hidden), mean.log(3), mean.log(100, hidden)
    assert math.isnan(total.compute())
    assert mean.compute() == 3


class Columns(sl.BaseMeter):
    def __init__(self):
        self.sums = np.ma.zeros(3, int)

    def log(self, row):
        self.sums += row

    def merge(self, other_state):
        self.sums += other_state["sums"]

    def compute(self):
        return int(self.sums.sum())


@pytest.mark.filterwarnings("ignore:Warning. converting a masked")
def test_masked_elements_are_no_observations(tmp_path):
    run = start(tmp_path, log_every=2)
    data = np.ma.array([1, 99, 3], mask=[0, 1, 0])
    for _ in range(2):
        sl.log_distribution("array", data)
        sl.log_distribution("list", list(data))
        sl.log_gathered("gathered", data)
        sl.log_meter("own", Columns, row=data)
        run.step()
    found = run.compute()
    for name in ("array", "list"):
        assert (found[name].count, found[name].max, found[name].sum) == (4, 3, 8)
    assert (found["gathered"], found["own"]) == ([[1, None, 3]] * 2, 8)
    assert sl.Image(data[None]).to_numpy().tolist() == [[1, 0, 3]]
    with pytest.raises(ValueError, match=r"counts are masked.*filled"):
        sl.Histogram(range(4), data)


def test_a_picture_of_several_frames_keeps_one_and_says_so_once(tmp_path):
    first, second = (PIL.Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "still.gif")
    for name in ("moving.gif", "pages.tiff"):
        first.save(tmp_path / name, save_all=True, append_images=[second], duration=50)
    script = """
        import sys, PIL.Image, steplog as sl
        sl.Image("still.gif")
        print("still", file=sys.stderr)
        for data in ("moving.gif", "moving.gif", PIL.Image.open("pages.tiff")):
            assert sl.Image(data).to_numpy()[0, 0].tolist() == [255, 0, 0]
        drawn = PIL.Image.open("moving.gif")
        drawn.putpixel((0, 0), (0, 255, 0))
        assert sl.Image(drawn).to_numpy()[0, 0].tolist() == [0, 255, 0]
    """
    lines = python(script, tmp_path).stderr.splitlines()
    assert [line.partition(" of several frames")[0] for line in lines] == [
        "still",
        "steplog: Image got a GIF",
        "steplog: Image got a TIFF",
    ]


def test_a_module_that_is_half_imported_breaks_no_call(tmp_path):
    script = """
        import sys, types, numpy as np, steplog as sl
        from steplog.meters import BaseMeter, DistributionMeter, SummedMeter

        class Scaled(BaseMeter):
            def __init__(self, scale):
                self.total = np.zeros(2) * scale
            log = merge = compute = None

        # This is how another thread finds a module whose first line has yet to run.
        for name in ("PIL.Image", "torch", "jax", "decimal", "omegaconf", "numpy.ma"):
            sys.modules[name] = types.ModuleType(name)
        assert sl.Image(np.ones((2, 3))).width == 3
        DistributionMeter().log([])
        assert Scaled.from_state_dict(Scaled(np.ones(2)).state_dict()).total.shape == (2,)
        try:
            SummedMeter().log("text")
        except TypeError:
            print("refused")
    """
    assert python(script, tmp_path).stdout == "refused\n"


def test_a_value_that_rounding_would_overflow_is_stored_as_it_is(tmp_path):
    run = start(tmp_path)
    sl.log_averaged("huge", 1.7e308, round=-308)
    run.step()
    assert stored(run) == {"huge": {1: 1.7e308}}
