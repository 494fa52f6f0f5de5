import json
import math

import numpy as np

from steplog import Histogram, Image, open_run

PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


def test_text_histograms_and_images_are_read_back(job, tmp_path):
    pixels = PIXELS.copy()
    image = Image(pixels, caption="a cat")
    pixels[:] = 0
    histogram = Histogram([0, 1, 2], [3, 4], sum=math.inf, nonfinite=1)
    job().add([1], {"text": "NaN", "h": histogram, "i": image, "mixed": 2}).add(
        [2], {"mixed": "bad \udc80"}
    ).close()
    run = open_run(tmp_path)
    assert run.series("text").values.tolist() == ["NaN"]
    assert run.series("h").values.tolist() == [histogram]
    assert run.series("mixed").values.tolist() == [2.0, "bad \\udc80"]
    (stored,) = run.series("i").values
    assert stored.caption == "a cat"
    np.testing.assert_array_equal(stored.to_numpy(), PIXELS)


def test_a_picture_that_cannot_be_encoded_is_counted_and_holds_up_no_row(job, tmp_path):
    job(tmp_path / "first").add([1], {"i": Image(PIXELS)}).close()
    (unreadable,) = open_run(tmp_path / "first").series("i").values
    (tmp_path / "first/attempt-0001/images/000001.png").unlink()
    one = job().add([1], {"i": unreadable, "x": 1}).add([2], {"x": 2}).close()
    assert open_run(tmp_path).series("x").values.tolist() == [1, 2]
    manifest = json.loads((tmp_path / "attempt-0001/manifest.json").read_text())
    assert (manifest["dropped"], manifest["contents"]["images"]) == ({"images": 1}, 0)
    assert ["Cannot encode" in one.warnings[0], "1 image could" in one.warnings[1]] == [True, True]
