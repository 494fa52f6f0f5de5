"""Binning on the device, and JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from single import start, stored

import steplog as sl

WHOLE = [0, 1, 1, 2, 7, 100]
REAL = [*WHOLE, -0.0, -0.3, 1e-3, 1e30, 1e300, math.nan, math.inf, -math.inf]
FLOATS = ["float8_e5m2", "float16", "bfloat16", "float32"]
INTEGERS = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32"]


def check_binning(array, as_numpy):
    with sl.group("g") as group:
        sl.log_distribution("d", array)
        sl.log_distribution("d", array[:0])
        sl.log_distribution("empty", array[:0])
    meter = sl.DistributionMeter()
    meter.log(as_numpy)
    expected, result = meter.compute(), group.compute()
    assert list(result) == ["d"]
    got = result["d"]
    assert (list(got.edges), list(got.counts)) == (expected["edges"], expected["counts"])
    assert (got.sum, got.nonfinite) == (pytest.approx(expected["sum"]), expected["nonfinite"])


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "float64", "int64", "uint64"])
def test_a_tensor_is_binned_like_its_numpy_copy(dtype):
    values = torch.tensor(REAL if "float" in dtype else WHOLE, dtype=torch.float64)
    tensor = values.to(getattr(torch, dtype)).reshape(2, -1).T
    check_binning(tensor, tensor.double().numpy())


@pytest.mark.parametrize(("dtype", "values"), [(torch.float32, REAL), (torch.uint8, WHOLE)])
def test_a_tensor_of_ten_million_elements_is_binned_in_pieces_to_the_same(dtype, values):
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)
    tensor = tensor.repeat_interleave(10**7 // len(values))
    check_binning(tensor, tensor.double().numpy())


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
def test_a_jax_array_is_binned_like_its_numpy_copy(dtype):
    values = np.array(REAL if "float" in dtype else WHOLE).astype(jnp.dtype(dtype))
    check_binning(jnp.asarray(values), values.astype(np.float64))


def test_jax_values_and_weights_outlive_their_donation(tmp_path):
    run = start(tmp_path)
    value = jnp.array(3.0)
    sl.log_averaged("mean", value, weight=jnp.array([3]))
    sl.log_dict({"mean": jnp.array(7, jnp.bfloat16), "torch": torch.tensor(2), "jax": value})
    jax.jit(lambda x: x + 1, donate_argnums=0)(value).block_until_ready()
    assert value.is_deleted()
    run.step()
    assert stored(run) == {"mean": {1: 4}, "torch": {1: 2}, "jax": {1: 3}}


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
@pytest.mark.parametrize("log", [sl.log_averaged, sl.log_distribution, sl.log_gathered])
def test_a_jax_tracer_is_refused_with_the_cure(tmp_path, transform, log):
    with start(tmp_path), pytest.raises(TypeError, match=r'"loss".*jax\.jit.*log it outside'):
        transform(lambda x: log("loss", x) or x)(1.0)
