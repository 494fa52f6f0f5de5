import math

import numpy as np
import pytest

from steplog import Histogram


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
