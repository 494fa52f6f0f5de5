import math

import numpy as np
import PIL.Image
import pytest

from steplog.store.read.reader import open_run
from steplog.values import Histogram, Image

PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


@pytest.mark.parametrize("q", [0, 0.01, 0.3, 0.5, 0.99, 1])
def test_quantiles_are_within_a_bin_of_numpys(q):
    data = np.random.default_rng(0).normal(size=500)
    counts, edges = np.histogram(data, bins=200)
    assert Histogram(edges, counts).quantile(q) == pytest.approx(
        np.quantile(data, q), abs=edges[1] - edges[0]
    )


def test_bins_without_width_give_exact_statistics():
    histogram = Histogram([0, 1, 1, 9, 9, 20], [0, 3, 0, 1, 0])
    assert (histogram.count, histogram.min, histogram.max, histogram.mean) == (4, 1, 9, 3)
    for q in (0.2, 0.5, 0.9):
        assert histogram.quantile(q) == pytest.approx(np.quantile([1, 1, 1, 9], q))


def test_an_empty_histogram_has_no_statistics():
    empty = Histogram([], [], nonfinite=2)
    assert empty.count == 0
    assert all(map(math.isnan, (empty.min, empty.max, empty.mean, empty.quantile(0.5))))


@pytest.mark.parametrize(
    ("edges", "counts", "complaint"),
    [
        ([1], [0, 1], "edges first"),
        ([1, 0], [1], "ascending"),
        ([0, math.inf], [1], "finite"),
        ([0, 1], [-1], "whole numbers"),
        ([0, 1], [0.5], "whole numbers"),
        ([[0, 1]], [1], "one-dimensional"),
    ],
)
def test_a_bad_histogram_is_refused(edges, counts, complaint):
    with pytest.raises(ValueError, match=complaint):
        Histogram(edges, counts)


def test_every_kind_of_picture_gives_the_same_pixels(tmp_path):
    import torch

    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.png")
    tensor = torch.tensor(PIXELS / 255, requires_grad=True).permute(2, 0, 1)
    kinds = [PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS.tolist(), tensor, tmp_path / "a.png"]
    for data in [*kinds, PIL.Image.fromarray(PIXELS)]:
        np.testing.assert_array_equal(Image(data).to_numpy(), PIXELS)
    assert Image(torch.ones(1, 5, 6, dtype=torch.bfloat16)).to_numpy().tolist() == [[255] * 6] * 5


@pytest.mark.parametrize(
    ("data", "complaint"),
    [(np.zeros((2, 3, 8, 8)), r"\(2, 3, 8, 8\)"), (PIXELS * 1.0, "0 to 89"), ([[300]], "300")],
)
def test_a_bad_picture_is_refused(data, complaint):
    with pytest.raises(ValueError, match=complaint):
        Image(data)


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
