"""v2/ was written by the first release with format 2, and every later one must read it.

Never regenerate it. Attempt 1 has only a number, and so format 1. Attempt 2 is sealed, and attempt
3 is a journal. Each of those two wrote one value of every type that is new, made of its number.
"""

from math import isnan
from pathlib import Path

import pytest

import steplog as sl


@pytest.fixture(params=[2, 3], ids=["segment", "journal"])
def stored(request):
    run, n = sl.open_run(Path(__file__).parent / "v2/run"), request.param
    assert run.series("loss").values.tolist() == [2, 3]
    yield n, lambda name: run.series(name).values[n - 2]
    assert run.damage == []


def test_a_table_has_its_cells(stored):
    n, value = stored
    assert (len(value("table")), value("table").columns) == (2, ("prompt", "reward", "ids", "seen"))
    prompt, reward, ids, seen = value("table").to_arrow().to_pydict().values()
    assert (prompt, reward[0], isnan(reward[1]), ids) == (["é", None], n / 2, True, [[n], []])
    png = value("list")[0].to_png()
    assert seen == [
        {"type": "image", "format": "png", "bytes": png, "caption": f"picture {n}"},
        {"type": "text", "format": None, "bytes": None, "caption": "none"},
    ]


def test_lists_sounds_and_videos_have_their_content(stored):
    n, value = stored
    assert [(image.caption, image.to_numpy().tolist()) for image in value("list")] == [
        (f"picture {n}", [[0, n], [128, 255]]),
        (None, [[n]]),
    ]
    sound, video, film = map(value, ("sound", "video", "film"))
    assert (sound.to_numpy() * 2**15).tolist() == [0, n, -n, 0]
    assert (sound.sample_rate, sound.seconds, sound.caption) == (8000, 4 / 8000, "click")
    assert video.to_numpy()[..., 0].tolist() == [[[0, n]], [[0, n]], [[255, n]]]
    assert (video.fps, video.frames, video.caption) == (10, 3, "blink")
    assert (film.format, film.to_bytes(), film.frames) == ("mp4", b"stored as it is", None)
