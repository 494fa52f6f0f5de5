"""The values that the topics log, and the check that steplog stored them."""

import numpy as np
from numpy.typing import NDArray

import steplog as sl


def metric_names(count: int = 20) -> list[str]:
    return [f"train/metric_{index:02}" for index in range(count)]


NAMES = metric_names()


def values(steps: int, count: int = 20, seed: int = 0) -> NDArray[np.float64]:
    """Return a row for each step. All values differ, and use the whole of a float64."""
    return np.random.default_rng(seed).lognormal(size=(steps, count))


def as_dicts(table: NDArray[np.float64]) -> list[dict[str, float]]:
    names = metric_names(table.shape[1])
    return [dict(zip(names, row, strict=True)) for row in table.tolist()]


def check_stored(expected: NDArray[np.float64], rtol: float = 1e-12, every: int = 1) -> None:
    """Raise unless the run in ./run has a point, with the expected value, at every step."""
    run = sl.open_run("run")
    for name, column in list(zip(metric_names(expected.shape[1]), expected.T, strict=True))[
        ::every
    ]:
        series = run.series(name)
        if not np.array_equal(series.steps, np.arange(1, len(column) + 1)):
            raise AssertionError(f"{name} has {len(series.steps)} points for {len(column)} steps.")
        np.testing.assert_allclose(series.values, column, rtol=rtol, err_msg=name)
