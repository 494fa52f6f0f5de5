import json
import zlib

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steplog as sl
from steplog.store.format import pieces
from steplog.store.format.files import open_folder


def store(folder, text, spans):
    for start, stop in spans:
        piece = pieces.Piece("journal-000001.jsonl", start, stop, min(start, spans[0][1]))
        (folder / piece.name).write_bytes(pieces.pack(text[start:stop], text[: piece.seed]))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sets(st.integers(1, 199), max_size=5), min_size=1, max_size=2), st.data())
def test_any_range_reads_back_even_if_two_senders_cut_differently(tmp_path_factory, senders, data):
    folder, text = tmp_path_factory.mktemp("pieces"), bytes(i * i % 23 for i in range(200))
    for cuts in map(sorted, senders):
        store(folder, text, list(zip([0, *cuts], [*cuts, 200], strict=True)))
    start, stop = data.draw(st.integers(0, 200)), data.draw(st.integers(0, 220))
    remote = open_folder(f"file://{folder}")
    assert remote.files() == {"journal-000001.jsonl": 200}
    assert remote.read("journal-000001.jsonl", start, stop) == text[start:stop]


def test_a_damaged_piece_is_reported_and_the_rest_reads(tmp_path):
    folder = tmp_path / "attempt-0001"
    folder.mkdir()
    (folder / "manifest.json").write_text('{"format_version": 1}')
    lines = [json.dumps({"step": i, "time": 0, "values": {"x": i}}) + "\n" for i in (1, 2, 3)]
    size = len(lines[0])
    store(folder, "".join(lines).encode(), [(i * size, (i + 1) * size) for i in range(3)])
    next(folder.glob(f"*.{size}-*")).write_bytes(b"rubbish")
    with pytest.warns(RuntimeWarning, match="journal-000001.jsonl: line 2"):
        assert sl.open_run(f"file://{tmp_path}").series("x").values.tolist() == [1, 3]


def test_float32_values_are_shortened_and_come_back_byte_for_byte():
    values = np.random.default_rng(0).normal(size=500) * np.logspace(-30, 30, 500)
    numbers = [*values.tolist(), *values.astype(np.float32).tolist(), 1e300]
    text = msgspec.json.encode({"numbers": numbers, "text": ":0.10000000149011612"}) + b"\n"
    piece = pieces.Piece("journal-000001.jsonl", 0, len(text), 0)
    packed = pieces.pack(text, b"")
    assert b"\x01" in zlib.decompress(packed)
    assert pieces.assemble([piece], 0, len(text), lambda names: [packed]) == text
