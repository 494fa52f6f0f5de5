"""A table's cells: copied at the call, and made into an Arrow column later, on another thread.

A column has one type, so cells that differ in kind all become text. Cells that are images, sounds
or videos become structs of `MEDIA_FIELDS`, and the column's other cells are then their captions.
"""

from __future__ import annotations

import datetime
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from steplog._base.escaping import encodable
from steplog._base.imports import arrow
from steplog._base.notices import general
from steplog._base.process import is_instance
from steplog.values import arrays
from steplog.values.arrays import OnDevice
from steplog.values.audio import AudioType
from steplog.values.base import ValueType, check_size
from steplog.values.image import Image, ImageType
from steplog.values.video import VideoType

#: A list of cells, an array, an array of Arrow's, or the bytes of such an array from another rank.
Column = Any
MEDIA_FIELDS = {"type": "string", "format": "string", "bytes": "binary", "caption": "string"}
MEDIA: tuple[ValueType[Any, Any], ...] = (ImageType(), AudioType(), VideoType())
_MEDIA_CLASSES = tuple(kind.value_class for kind in MEDIA)
_CELL_BYTES = 32
_MAX_DEPTH = 16
_MAX_KEYS = 100  # Dicts that have more keys between them are text, as each would be a column.
_NONE = type(None)
_TEXT, _SMALL = frozenset({str}), frozenset({_NONE, bool, int, float})
_ATOMS = _TEXT | _SMALL
_ARROW_KNOWS = (datetime.date, datetime.time, datetime.timedelta, Decimal, bytes)


class CellCopier:
    """Copies the columns of one table, and refuses as soon as they are too large."""

    def __init__(self) -> None:
        self.size = 0
        self.on_device: list[OnDevice] = []

    def count(self, size: int) -> None:
        self.size += size
        check_size("Table: a table", self.size, "Pass a sample of its rows")

    def count_cells(self, count: int) -> None:
        self.count(_CELL_BYTES * count)

    def column(self, cells: Any) -> Column:
        if is_instance(cells, "pandas", "Series") or is_instance(cells, "pandas", "Index"):
            return self._series(cells)
        if is_instance(cells, "pyarrow", "Array") or is_instance(cells, "pyarrow", "ChunkedArray"):
            self.count(cells.nbytes)
            chunks = getattr(cells, "chunks", [cells])
            return arrow().concat_arrays(chunks) if chunks else cells  # It may share an array's.
        if hasattr(cells, "shape"):
            return self._array(cells)
        cells = list(cells)
        types = set(map(type, cells)) - {_NONE}
        if (
            len(types) == 1
            and issubclass(types.pop(), _ARROW_KNOWS)
            and not any(map(_lacks, cells))
        ):
            return self._by_arrow(cells)
        if cells and all(map(arrays.is_on_device, cells)) and _are_alike(cells):
            return self._array(arrays.stacked(cells))
        return self._cells(cells, 0)

    def _series(self, series: Any) -> Column:
        categories = getattr(series.dtype, "categories", None)
        # Parquet keeps only categories that are texts, and refuses intervals.
        if series.dtype == object or (
            categories is not None and categories.inferred_type != "string"
        ):
            return self.column([None if _lacks(cell) else cell for cell in series.tolist()])
        if isinstance(series.dtype, np.dtype):  # Arrow would make a missing value of a NaN.
            return self._array(series.to_numpy())
        return self._by_arrow(series)

    def _by_arrow(self, cells: Any) -> Column:
        """What Arrow has no type for, such as an infinite `Decimal`, becomes text."""
        try:
            converted = arrow().array(cells)
        except (TypeError, ValueError, NotImplementedError):
            return self._cells([None if _lacks(cell) else cell for cell in cells], 0)
        return self.column(converted)

    def _array(self, data: Any) -> Column:
        self.count_cells(math.prod(data.shape))
        if arrays.is_on_device(data):
            self.on_device.append(OnDevice(data))
            return self.on_device[-1]
        array = data if isinstance(data, np.ndarray) else arrays.to_host(data)
        if array.dtype.kind in "biuf" and type(array) is np.ndarray and array.itemsize <= 8:
            return array.astype(np.float32 if array.dtype == np.float16 else array.dtype.name)
        if array.dtype.kind in "mM" and array.ndim == 1:
            return self._by_arrow(array)
        return self._cell(array.tolist(), 0)

    def _cells(self, cells: list[Any], depth: int) -> list[Any]:
        self.count_cells(len(cells))
        if not (types := set(map(type, cells))) <= _ATOMS:
            return [self._cell(cell, depth + 1) for cell in cells]
        if str in types:
            self.count(sum(len(cell) for cell in cells if type(cell) is str))
        return cells

    def _cell(self, cell: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("Table: a cell contains itself or is nested too deeply. Flatten it.")
        if type(cell) is list:
            return self._cells(cell.copy(), depth)
        if type(cell) is dict and _TEXT.issuperset(map(type, cell)):
            self.count(sum(map(len, cell)))
            return dict(zip(cell, self._cells([*cell.values()], depth), strict=True))
        if isinstance(cell, np.generic) and cell.dtype.kind in "biuf":
            cell = float(cell) if cell.dtype.kind == "f" else cell.item()
        if type(cell) in _SMALL:
            return cell
        if is_instance(cell, "PIL.Image", "Image"):
            cell = Image(cell)
        if kind := _media_type(cell):
            self.count(kind.size(cell))
            self.on_device += kind.on_device(cell := kind.capture(cell))
            return cell
        if isinstance(cell, Mapping):
            return self._cell({f"{key}": item for key, item in cell.items()}, depth + 1)
        if isinstance(cell, list | tuple | set | frozenset):
            return self._cells(list(cell), depth)
        if hasattr(cell, "__array__") and hasattr(cell, "shape") and not np.isscalar(cell):
            return self._array(cell)
        self.count(len(text := str.__str__(cell) if isinstance(cell, str) else str(cell)))
        return text


def _lacks(cell: Any) -> bool:
    """Whether it is how pandas marks a missing cell among objects."""
    is_nan = isinstance(cell, float) and cell != cell
    return is_nan or type(cell).__name__ in ("NAType", "NaTType")


def _are_alike(tensors: list[Any]) -> bool:
    return len({(each.shape, each.dtype, each.device) for each in tensors}) == 1


def _media_type(cell: Any) -> ValueType[Any, Any] | None:
    return next((kind for kind in MEDIA if isinstance(cell, kind.value_class)), None)


def _plain(cell: Any) -> Any:
    """With lists in place of arrays, and only such text and integers as Arrow can hold."""
    if type(cell) is str:
        return encodable(cell)
    if type(cell) is int:
        return cell if -(2**63) <= cell < 2**63 else f"{Decimal(cell):f}"
    if type(cell) is list:
        return list(map(_plain, cell))
    if type(cell) is dict:
        return {encodable(key): _plain(item) for key, item in cell.items()}
    return np.asarray(cell).tolist() if isinstance(cell, np.ndarray | OnDevice) else cell


def to_arrow(column: Column) -> Any:
    pa = arrow()
    if isinstance(column, bytes):
        return pa.ipc.open_stream(column).read_all().column(0)
    if isinstance(column, np.ndarray | OnDevice) and len(column.shape) == 1:
        return pa.array(np.asarray(column))
    if not isinstance(cells := _plain(column), list):
        return column
    if any(map(_shows_media, cells)):
        return _media_column(cells)
    if _have_one_type(cells):
        try:
            return pa.array(cells)
        except pa.ArrowInvalid:  # An integer among floats that no float equals.
            pass
    return pa.array(list(map(_text, cells)), pa.string())


def _have_one_type(cells: Iterable[Any]) -> bool:
    """Arrow would take True for 1.0 among floats, and a str for its letters among lists."""
    cells = [cell for cell in cells if cell is not None]
    types = set(map(type, cells))
    if types == {list}:
        return _have_one_type(chain.from_iterable(cells))
    if types == {dict}:
        keys = set(chain.from_iterable(cells))
        each = ([cell.get(key) for cell in cells] for key in keys)
        return 0 < len(keys) <= _MAX_KEYS and all(map(_have_one_type, each))
    return types <= {int, float} or types in ({str}, {bool})


def _text(cell: Any) -> str | None:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=_named)
    return None if cell is None else str(cell)


def _named(media: Any) -> str:
    general.tell(
        "Table: an image, sound or video is stored only if it is a cell, or in a list that is a "
        "cell. One that lies deeper is stored as its description. This is said once."
    )
    return encodable(repr(media))


def _shows_media(cell: Any) -> bool:
    items = cell if type(cell) is list else (cell,)
    return any(isinstance(item, _MEDIA_CLASSES) for item in items)


def _media_column(cells: list[Any]) -> Any:
    pa = arrow()
    struct = pa.struct([(name, pa.type_for_alias(type)) for name, type in MEDIA_FIELDS.items()])
    if not any(type(cell) is list and _shows_media(cell) for cell in cells):
        return pa.array(list(map(_media_cell, cells)), struct)
    lists = (cell if cell is None or type(cell) is list else [cell] for cell in cells)
    return pa.array([each and list(map(_media_cell, each)) for each in lists], pa.list_(struct))


def _media_cell(cell: Any) -> dict[str, Any] | None:
    if (kind := _media_type(cell)) is None:
        return None if cell is None else {"type": "text", "caption": _text(cell)}
    [file] = kind.files(cell)
    fields = kind.name, file.suffix[1:], file.encode(), cell.caption
    return dict(zip(MEDIA_FIELDS, fields, strict=True))


def holds_media(type: Any) -> bool:
    """Whether an Arrow column of this type is one of images, sounds or videos."""
    pa = arrow()
    type = type.value_type if pa.types.is_list(type) else type
    fields = [(field.name, str(field.type)) for field in type] if pa.types.is_struct(type) else []
    return fields == list(MEDIA_FIELDS.items())


def as_json(cell: Any) -> Any:
    """A cell that Arrow gave, with text in place of such things as dates and bytes."""
    if isinstance(cell, list | tuple):
        return list(map(as_json, cell))
    if isinstance(cell, dict):
        return {key: as_json(item) for key, item in cell.items()}
    return cell if type(cell) in _ATOMS else str(cell)


def as_texts(column: Any) -> list[str]:
    """An Arrow column as it reads. A missing cell is empty, and media are their captions."""
    if not holds_media(column.type):
        return [_text(as_json(cell)) or "" for cell in column.to_pylist()]
    listed = (cell if isinstance(cell, list) else [cell] for cell in column.to_pylist())
    return [", ".join(m["caption"] or f"[{m['type']}]" for m in each if m) for each in listed]


def pack_column(column: Column) -> tuple[str, Any]:
    """For the way to rank 0. Neither end converts or encodes anything."""
    if isinstance(column, np.ndarray | OnDevice):
        return "array", arrays.pack_array(np.asarray(column))
    if isinstance(column, list):
        return "cells", msgspec.msgpack.encode(_plain(column), enc_hook=_pack_media)
    pa = arrow()
    table, sink = pa.table({"": column}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return "arrow", memoryview(sink.getvalue())


def unpack_column(packed: Sequence[Any]) -> Column:
    form, data = packed
    if form == "cells":
        return msgspec.msgpack.decode(data, ext_hook=_unpack_media)
    return arrays.unpack_array(data) if form == "array" else data


def _pack_media(cell: Any) -> msgspec.msgpack.Ext:
    code = next(i for i, each in enumerate(_MEDIA_CLASSES) if isinstance(cell, each))
    return msgspec.msgpack.Ext(code, msgspec.msgpack.encode(MEDIA[code].pack(cell)))


def _unpack_media(code: int, data: memoryview) -> Any:
    return MEDIA[code].unpack(msgspec.msgpack.decode(data))
