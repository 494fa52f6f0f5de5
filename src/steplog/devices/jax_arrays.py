"""Snapshots of JAX arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from steplog.devices.pending import (
    BUCKET_SHIFT,
    BUCKETS,
    FLOAT32_MAX,
    Derived,
    Pending,
    not_scalar,
    together,
)


class _Array(Pending):
    __slots__ = ("_array",)

    def __init__(self, array: jax.Array) -> None:
        array.copy_to_host_async()
        self._array: Any = array

    def ready(self) -> bool:
        return bool(self._array.is_ready())

    def result(self) -> Any:
        return np.asarray(self._array)


def holders(value: jax.Array) -> None:
    return None


def _checked(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "got a JAX tracer: under jax.jit, grad or vmap there is no value yet. Return it from "
            "the transformed function, and log it outside."
        )
    if not any(
        jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)
    ):
        raise TypeError(f"expected real numbers, got an array of {value.dtype}. Convert it first.")
    if value.is_fully_addressable:
        return value
    if not value.is_fully_replicated:
        raise TypeError("got an array that is spread over processes. Log this process's shards.")
    return value.addressable_data(0)


def capture_array(value: jax.Array) -> Pending:
    value = _checked(value)
    # A copy, since a later call may be given the array to donate, which deletes it.
    with jax.ensure_compile_time_eval():
        return _Array(value.copy())


def capture_scalar(value: jax.Array) -> Pending:
    if value.size != 1:
        raise not_scalar("an array", value.shape)
    return Derived(np.ndarray.item, [capture_array(value)])


def capture_scalars(values: Sequence[jax.Array]) -> Pending:
    return together([capture_scalar(value) for value in values])


@jax.jit
def _bin(values: jax.Array) -> tuple[jax.Array, ...]:
    wide = values.reshape(-1).astype(jax.dtypes.canonicalize_dtype(jnp.float64))
    finite = jnp.isfinite(wide)
    narrow = jnp.where(finite, wide.clip(-FLOAT32_MAX, FLOAT32_MAX), jnp.nan).astype(jnp.float32)
    buckets = jax.lax.bitcast_convert_type(narrow, jnp.uint32) >> BUCKET_SHIFT
    return (
        jnp.zeros(BUCKETS, jnp.uint32).at[buckets].add(1),
        wide.min(where=finite, initial=jnp.inf),
        wide.max(where=finite, initial=-jnp.inf),
        wide.sum(where=finite),
        (~finite).sum(),
    )


def bin_values(value: jax.Array) -> Pending:
    with jax.ensure_compile_time_eval():
        parts = _bin(_checked(value))
    return Derived(lambda *results: results, [_Array(part) for part in parts])
