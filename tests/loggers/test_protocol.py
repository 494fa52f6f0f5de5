"""What a logger gets by declaring protocol 2, and what one that does not declare it is spared."""

import copy
import json
import pickle
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import steplog as sl
from steplog.loggers import Feed
from steplog.testing import MemoryLogger
from steplog.values import TYPES

NAMES = [
    *("value_types", "log_row", "end_batch", "restart_after", "end_run"),
    *("begin_sync", "find_missing"),
]


class Plain(sl.Logger):
    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append((step, metrics))


def train(folder, logger):
    """Steps 1 to 3, and then step 2 again."""
    with sl.Run(folder, loggers=[logger], health=False) as run:
        for loss in (1, 2, 3, 20):
            if loss == 20:
                run.rewind(1)
            sl.log_averaged("loss", loss)
            run.step()
        run.write({"note": "hi"})


def test_the_protocol_is_exactly_these_names():
    assert {name for name in vars(sl.Logger) if name[0] != "_"} == {*NAMES, "log_metrics", "flush"}


def test_rows_come_with_the_times_that_the_store_has_and_each_batch_ends(tmp_path):
    class Batched(Plain, protocol=2):
        def log_row(self, metrics, step, wall_time):
            self.rows.append(wall_time)

        def end_batch(self):
            self.rows.append("end")

    with sl.Run(tmp_path, loggers=[logger := Batched()], health=False) as run:
        for step in (1, 2):
            run.write({"a": 1}, step=step)
            run.flush()
    first, second = sl.open_run(tmp_path).series("a").times
    assert logger.rows == [first, "end", second, "end"]


@pytest.mark.parametrize("place", ["class", "instance", "first mixin", "last mixin"])
def test_a_logger_that_has_the_names_for_its_own_ends_keeps_them(place, tmp_path, caplog):
    called = []
    own = {name: lambda *_, name=name: called.append(name) for name in NAMES}
    mixin = type("Mixin", (), own)
    bases = {"first mixin": (mixin, Plain), "last mixin": (Plain, mixin)}.get(place, (Plain,))
    logger = type("Mine", bases, own if place == "class" else {})()
    vars(logger).update(own if place == "instance" else {})
    train(tmp_path, logger)
    losses = [(step, {"loss": loss}) for step, loss in [(1, 1), (2, 2), (3, 3), (2, 20)]]
    assert logger.rows == [*losses, (2, {"note": "hi"})]
    assert (called, "Mine" in caplog.text) == ([], False)
    for name in NAMES:
        getattr(logger, name)()
    assert called == NAMES


def test_a_subclass_of_a_built_in_logger_keeps_its_restarts_whatever_names_it_has(tmp_path, caplog):
    class Doubling(sl.TensorBoardLogger):
        value_types = log_row = end_batch = restart_after = end_run = None

        def log_metrics(self, metrics, step):
            super().log_metrics({name: 2 * value for name, value in metrics.items()}, step)

    train(tmp_path, Doubling())
    events = EventAccumulator(str(tmp_path)).Reload().Tensors("loss")
    assert [(each.step, each.tensor_proto.float_val[0]) for each in events] == [(1, 2), (2, 40)]
    assert "Doubling" not in caplog.text


def test_a_subclass_that_declares_it_extends_a_built_in_logger(tmp_path):
    class Signed(sl.JSONLLogger, protocol=2):
        def end_run(self, status):
            self.log_row({"status": status}, 9, 5.0)

    train(tmp_path, Signed())
    last = (tmp_path / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last) == {"step": 9, "time": 5.0, "status": "finished"}


def test_an_unknown_protocol_is_refused():
    with pytest.raises(TypeError, match="must be 1 or 2, got 3"):
        type("Mine", (Plain,), {}, protocol=3)


def test_a_new_type_of_value_reaches_only_the_loggers_that_declare_it(monkeypatch):
    class BytesType(type(TYPES["text"])):
        value_class = bytes

    class Declaring(Plain, protocol=2):
        value_types = (bytes,)

    class Older(MemoryLogger):
        pass

    monkeypatch.setitem(TYPES, "bytes", BytesType())
    rows = [{"n": 1, "text": "a", "new": b"b"}, {"new": b"c"}]
    default = [(1, {"n": 1, "text": "a"})]
    for logger, expected, left_out in [
        (Plain(), default, ["bytes"]),
        (Older(), default, ["bytes"]),
        (MemoryLogger(), list(enumerate(rows, 1)), []),
        (Declaring(), [(1, {"n": 1, "new": b"b"}), (2, {"new": b"c"})], ["str"]),
    ]:
        warnings = []
        feed = Feed(logger, warnings.append)
        feed.put([1, 2], rows)
        assert feed.close().wait(30)
        assert logger.rows == expected
        assert [each.split("takes no ")[1].split(",")[0] for each in warnings] == left_out


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda logger: pickle.loads(pickle.dumps(logger))])
def test_a_logger_that_has_warned_can_be_copied(twin, tmp_path):
    logger = sl.CSVLogger(tmp_path / "m.csv")
    logger.log_metrics({"h": sl.Histogram([0, 1], [1])}, 1)
    twin(logger).log_metrics({"a": 5}, 2)
    assert (tmp_path / "m.csv").read_text().endswith(",5\n")


def test_a_progress_logger_that_the_first_release_pickled_still_works(capsys):
    logger = pickle.loads(Path(__file__).with_name("released_progress.pickle").read_bytes())
    logger.log_metrics({"a": 1}, 2)
    logger.finalize()
    assert capsys.readouterr().out.startswith("step 2/7 | a=1 |")
