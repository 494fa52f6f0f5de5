import datetime
import io
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec import msgpack

import steplog as sl
from steplog.values import TYPES

ROWS = [
    {"prompt": "2 + 2", "reward": 1.0, "tokens": 3, "done": True},
    {"prompt": "é\n<b>", "reward": math.inf, "tokens": 0, "done": False},
]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}


def stored(table):
    """As pyarrow reads its file, which must be the same if the table came from another rank."""
    kind = TYPES["table"]
    sent = kind.unpack(msgpack.decode(msgpack.encode(kind.pack(table))))
    here, there = (pq.read_table(io.BytesIO(each.to_parquet())) for each in (table, sent))
    assert (repr(here.to_pydict()), here.schema) == (repr(there.to_pydict()), there.schema)
    return here


@pytest.mark.parametrize("data", [ROWS, COLUMNS, pd.DataFrame(ROWS), pa.table(COLUMNS)], ids=type)
def test_every_form_of_table_gives_the_same_rows(data):
    table = sl.Table(data)
    assert (len(table), table.columns) == (2, tuple(COLUMNS))
    assert stored(table).to_pylist() == ROWS
    pd.testing.assert_frame_equal(table.to_pandas(), pd.DataFrame(ROWS))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, 2.5, None], [1.0, 2.5, None]),
        ([np.float32(0.5), np.int8(2), math.nan], [0.5, 2.0, math.nan]),
        ([1, "a", None, True], ["1", "a", None, "True"]),
        ([1.5, True], ["1.5", "True"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([None, None], [None, None]),
        (["bad \udc80", np.str_("b")], ["bad \\udc80", "b"]),
        ([[1, 2], (), np.arange(2), None], [[1, 2], [], [0, 1], None]),
        ([["a"], "bc"], ['["a"]', "bc"]),
        ([[1, "é"]], ['[1, "é"]']),
        ([[{"content": "hi", "role": "user"}]], [[{"content": "hi", "role": "user"}]]),
        ([{}, {}], ["{}", "{}"]),
        ([{1: 2}, {1: "x"}], ['{"1": 2}', '{"1": "x"}']),
        ([datetime.date(2026, 1, 2), None], [datetime.date(2026, 1, 2), None]),
        ([b"\xff", b""], [b"\xff", b""]),
        ([Decimal("Infinity"), None], ["Infinity", None]),
        ([1j, range(2)], ["1j", "range(0, 2)"]),
        (np.eye(2), [[1.0, 0.0], [0.0, 1.0]]),
        (np.array(["a", "bc"]), ["a", "bc"]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (pd.Series([0.5, math.nan]), [0.5, math.nan]),
        (pd.Series(["a", math.nan, 3], dtype=object), ["a", None, "3"]),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series(["a", "b", "a"], dtype="category"), ["a", "b", "a"]),
        (pd.Series(pd.cut([1, 9], [0.5, 2.5])), ["(0.5, 2.5]", None]),
        ([], []),
    ],
)
def test_a_column_keeps_its_cells_or_becomes_text(cells, expected):
    assert repr(stored(sl.Table({"x": cells}))["x"].to_pylist()) == repr(expected)


def test_a_missing_key_is_none_and_only_a_telling_index_is_kept():
    assert stored(sl.Table([{"a": 1}, {2: "b"}])).to_pydict() == {"a": [1, None], "2": [None, "b"]}
    frame = pd.DataFrame({"task": ["x", "y", "x"], "score": [1, 2, 3]})
    assert sl.Table(frame[frame.score > 1]).columns == ("task", "score")
    assert stored(sl.Table(frame.groupby("task").sum())).to_pydict() == {
        "task": ["x", "y"],
        "score": [4, 2],
    }
    assert stored(sl.Table([])).shape == (0, 0)


def test_changing_the_data_afterwards_changes_nothing():
    numbers, nested, frame = np.zeros(2), [[0], [0]], pd.DataFrame({"x": [0, 0]})
    shared = pa.table({"x": numbers})
    tables = [sl.Table(each) for each in ({"x": numbers}, {"x": nested}, frame, shared)]
    numbers[0] = nested[0][0] = frame.iloc[0, 0] = 7
    assert [np.sum(stored(table)["x"].to_pylist()) for table in tables] == [0] * 4


def test_cells_may_be_images_sounds_and_lists_of_them():
    picture, sound = sl.Image(np.eye(2), "eye"), sl.Audio([0.0, 0.5], 8000)
    data = {"one": [picture, "failed", sound], "many": [[picture, picture.to_pil()], None, picture]}
    one, many = stored(sl.Table(data)).to_pydict().values()
    assert [(cell["type"], cell["format"], cell["caption"]) for cell in one] == [
        ("image", "png", "eye"),
        ("text", None, "failed"),
        ("audio", "wav", None),
    ]
    assert [cell and len(cell) for cell in many] == [2, None, 1]
    for cell in (one[0], *many[0]):
        assert np.asarray(PIL.Image.open(io.BytesIO(cell["bytes"]))).tolist() == [
            [255, 0],
            [0, 255],
        ]


ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ("table.csv", "got a str. Pass a list of dicts"),
        ([[1, 2]], "a row is a list"),
        ({"a": 1}, "'a' is one int"),
        ({"a": "text"}, "'a' is one str"),
        ({"a": [1], "b": [1, 2]}, "'a' has 1 and 'b' has 2"),
        ({1: [1], "1": [2]}, "two columns are called '1'"),
        ({"a": [ENDLESS]}, "contains itself"),
        ([{i: 0} for i in range(1001)], "1,000 columns"),
        ({"a": range(10**12)}, "256 MiB"),
        ({"a": ["x" * 2**20] * 257}, "256 MiB.*sample of its rows"),
        ({"a": [np.broadcast_to(0.0, 10**10)]}, "256 MiB"),
    ],
)
def test_a_bad_table_is_refused(data, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        sl.Table(data)
