"""What every row of `TYPES` must do. A new type needs one more of the `SAMPLES`."""

import msgspec
import numpy as np
import pytest
from launch import ranks
from single import start, tuned

import steplog as sl
from steplog.values import FOLDERS, TYPES

SAMPLES = {
    "text": "NaN é",
    "image": sl.Image(np.arange(12, dtype=np.uint8).reshape(2, 2, 3), "a cat"),
    "histogram": sl.Histogram([0, 1, 2], [3, 4], sum=np.inf, nonfinite=1),
    "images": [sl.Image(np.eye(2), "first"), sl.Image(np.ones((3, 2)))],
    "table": sl.Table(
        {"text": ["é", None], "n": np.float32([1, 2]), "seen": [sl.Image(np.eye(2)), "nothing"]}
    ),
    "audio": sl.Audio(np.linspace(-1, 1, 20).reshape(10, 2), 8000, "a ramp"),
    "video": sl.Video(np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3), 10, "two frames"),
}


def as_stored(name, value):
    kind = TYPES[name]
    assert isinstance(value, kind.value_class)
    files = kind.files(value)
    return kind.to_record(value, *[f.suffix for f in files]), [f.encode() for f in files]


@pytest.mark.parametrize("sealed", [False, True])
def test_each_type_is_written_on_two_ranks_mirrored_and_read_back(tmp_path, sealed):
    url = f"file://{tmp_path}/mirror"

    def main(rank):
        opened = tuned(worth_sealing=1 if sealed else 2**30)
        with opened(tmp_path / "first", loggers=[], mirror=url) as run:
            run.write(SAMPLES, step=rank)

    ranks(2, main)
    start(tmp_path / "second", mirror=url).close()
    assert bool(list(tmp_path.glob("mirror/attempt-0001/*.parquet"))) == sealed
    for where in (tmp_path / "first", url, tmp_path / "second"):
        run = sl.open_run(where)
        for name in TYPES:
            found = [as_stored(name, value) for value in run.series(name).values]
            assert found == [as_stored(name, SAMPLES[name])] * 2
        assert run.damage == []


@pytest.mark.parametrize("kind", FOLDERS.values(), ids=FOLDERS)
@pytest.mark.parametrize("harm", ["../../{}", "/{}", "{}/../../../other"])
def test_a_record_cannot_name_a_file_outside_its_folder(kind, harm):
    fields = msgspec.to_builtins(kind.to_record(SAMPLES[kind.name], kind.path(1)))
    assert msgspec.convert(fields, kind.record).path == kind.path(1)
    with pytest.raises(msgspec.ValidationError, match="path"):
        msgspec.convert(fields | {"path": harm.format(kind.path(1))}, kind.record)


def test_a_value_given_to_the_wrong_call_is_told_the_right_one(tmp_path):
    with sl.Run(tmp_path, loggers=[]) as run:
        with pytest.raises(TypeError, match=r"got a table\. Store it with run\.write"):
            sl.log_dict({"rollouts": sl.Table([{"a": 1}])})
        with pytest.raises(TypeError, match=r"got list\. Wrap rows or a DataFrame in Table"):
            run.write({"rollouts": [{"a": 1}]})
