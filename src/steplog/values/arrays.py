"""The arrays that values are made of: taken from the caller without waiting for a device."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from steplog._base.process import is_instance


class OnDevice:
    """A copy of a tensor or a JAX array, made on its device. Its shape is known at once.

    `run.write` has it copied to the host in the background, and puts the result in `array`.
    """

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        # JAX arrays never change, but one that is donated to a later call is deleted.
        self.array = array.detach().clone() if hasattr(array, "detach") else array.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def nbytes(self) -> int:
        return int(self.array.nbytes)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of `to_host`."""
        return _numpy_dtype(self.array.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Wait for the device, unless the array has arrived."""
        return np.asarray(to_host(self.array), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDevice, (to_host(self.array),)


def is_on_device(data: Any) -> bool:
    """Whether reading it could mean waiting. JAX computes in the background on a CPU too."""
    if is_instance(data, "torch", "Tensor"):
        return not data.is_cpu
    return is_instance(data, "jax", "Array")


def taken(data: Any) -> np.ndarray | OnDevice:
    """An array from the caller. One that is on the host may still be the caller's own."""
    return OnDevice(data) if is_on_device(data) else to_host(data)


def to_host(data: Any) -> np.ndarray:
    if is_instance(data, "numpy.ma", "MaskedArray"):
        data = data.filled(0)  # Black or silent, as NaN is.
    if hasattr(data, "detach") and hasattr(data, "cpu"):
        data = data.detach().cpu()
        if data.is_floating_point() and data.element_size() < 4:
            data = data.float()  # NumPy has no bfloat16.
    array = np.asarray(data)
    is_added = array.dtype.isbuiltin == 2  # Such as the bfloat16 of JAX.
    return array.astype(np.float32) if is_added else array


def stacked(parts: Sequence[Any]) -> Any:
    """Tensors or JAX arrays of one shape as one, on their device."""
    return sys.modules["torch" if hasattr(parts[0], "detach") else "jax.numpy"].stack(list(parts))


def on_device(*parts: object) -> list[OnDevice]:
    return [part for part in parts if isinstance(part, OnDevice)]


def pack_array(array: np.ndarray) -> tuple[str, tuple[int, ...], memoryview]:
    return array.dtype.str, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def unpack_array(packed: Sequence[Any]) -> np.ndarray:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)


def _numpy_dtype(dtype: object) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(np.float32 if "float" in name and name != "float64" else name)
