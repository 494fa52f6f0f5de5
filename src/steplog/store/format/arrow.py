"""Between NumPy and pyarrow, by buffers: `pyarrow.array` would import pandas if it is there.

Take `pa` and `pq` from here, so that a pyarrow that does not suit NumPy is refused with the cure.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from steplog._base.libraries import check_pyarrow

check_pyarrow()

import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402

__all__ = ["from_numbers", "from_texts", "pa", "pq", "to_numbers"]


def from_numbers(values: np.ndarray, valid: np.ndarray | None = None) -> Any:
    buffers = [_bitmap(valid), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_texts(texts: Sequence[bytes], valid: np.ndarray | None = None) -> Any:
    """Large strings. If `valid` is given, `texts` are for its true places only."""
    sizes = np.zeros(1 + len(texts if valid is None else valid), np.int64)
    sizes[1:][slice(None) if valid is None else valid] = list(map(len, texts))
    buffers = [_bitmap(valid), pa.py_buffer(sizes.cumsum()), pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(pa.large_string(), len(sizes) - 1, buffers)


def to_numbers(array: Any, dtype: type, nulls: Any = None) -> np.ndarray:
    """A read-only view, or a copy with `nulls` (a number or an array) where values are null."""
    if array.type != pa.from_numpy_dtype(dtype):
        raise ValueError(f"a column has the type {array.type}")
    bitmap, data = array.buffers()
    span = slice(array.offset, array.offset + len(array))
    values: np.ndarray = np.frombuffer(data, dtype, span.stop)[span]
    if not array.null_count:
        return values
    if nulls is None:
        raise ValueError("a required value is null")
    valid = np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")[span]
    return np.where(valid, values, nulls)


def _bitmap(valid: np.ndarray | None) -> Any:
    return None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
