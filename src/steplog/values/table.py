"""A table as a value.

Cells are copied at the call. Making Parquet of them, and reading a stored table, wait until asked
for.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

from steplog._base.escaping import encodable
from steplog._base.imports import arrow
from steplog._base.process import is_instance
from steplog.values import cells
from steplog.values.arrays import OnDevice
from steplog.values.base import MAX_BYTES, Count, Read, Record, ValueFile, ValueType, path_pattern

if TYPE_CHECKING:
    import pyarrow

MAX_COLUMNS = 1000
_SUFFIXES = {".parquet": "application/vnd.apache.parquet"}
_FORMS = "Pass a list of dicts, a dict of columns, a DataFrame or a pyarrow Table."


class Table:
    """Rows for `run.write`, such as prompts with their completions and rewards.

    `data` is a list of dicts, a dict of columns, a DataFrame or a pyarrow Table. A cell may be
    None, a number, text, a list, a dict, an array or tensor, or an `Image`, `Audio` or `Video`.
    Anything else becomes text, as does a column whose cells differ in kind.
    """

    def __init__(self, data: Any) -> None:
        copier, named = cells.CellCopier(), _named_columns(data)
        #: The columns' names, in order.
        self.columns = _names([name for name, _ in named])
        self._rows = _length(self.columns, [column for _, column in named])
        cells.CellCopier().count_cells(
            self._rows * len(named)
        )  # To refuse before anything is copied.
        self._source: list[cells.Column] | Callable[[], bytes]
        self._source = [copier.column(column) for _, column in named]
        self._size, self._on_device = copier.size, copier.on_device

    def __len__(self) -> int:
        return self._rows

    def to_arrow(self) -> pyarrow.Table:
        pa = arrow()
        if callable(self._source):
            # Arrow's own threads can abort a process that exits meanwhile.
            file = pa.parquet.ParquetFile(pa.BufferReader(self._source()))
            return file.read(use_threads=False)
        return pa.table(list(map(cells.to_arrow, self._source)), names=list(self.columns))

    def to_pandas(self) -> Any:
        """A DataFrame. This needs pandas, which steplog does not install."""
        return self.to_arrow().to_pandas()

    def to_parquet(self) -> bytes:
        """The bytes of a Parquet file."""
        if callable(self._source):
            return self._source()
        pa = arrow()
        pa.parquet.write_table(self.to_arrow(), sink := pa.BufferOutputStream(), compression="zstd")
        return bytes(sink.getvalue())

    def __repr__(self) -> str:
        return f"Table({self._rows:,} row{'s' * (self._rows != 1)}, columns={list(self.columns)})"


def _named_columns(data: Any) -> list[tuple[Any, Any]]:
    if isinstance(data, Mapping):
        return list(data.items())
    if is_instance(data, "pandas", "DataFrame"):
        # An index that only numbers the rows says nothing.
        is_telling = any(data.index.names) or (len(data) and data.index.dtype.kind not in "iu")
        return list((data.reset_index(allow_duplicates=True) if is_telling else data).items())
    if hasattr(data, "to_arrow"):  # Also the frames of Polars.
        data = data.to_arrow()
    if is_instance(data, "pyarrow", "Table") or is_instance(data, "pyarrow", "RecordBatch"):
        return list(zip(data.schema.names, data.columns, strict=True))
    if isinstance(data, str | bytes) or not (
        isinstance(data, Iterable) and isinstance(data, Sized)
    ):
        raise TypeError(f"Table: got a {type(data).__name__}. {_FORMS}")
    cells.CellCopier().count_cells(len(data))
    rows: list[Any] = list(data)
    for kind in set(map(type, rows)):
        if not issubclass(kind, Mapping):
            raise TypeError(f"Table: a row is a {kind.__name__}, and has no names. {_FORMS}")
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    cells.CellCopier().count_cells(len(rows) * len(_names(keys)))
    return [(key, [row.get(key) for row in rows]) for key in keys]


def _names(keys: list[Any]) -> tuple[str, ...]:
    if len(keys) > MAX_COLUMNS:
        raise ValueError(
            f"Table: a table may have {MAX_COLUMNS:,} columns, and this has {len(keys):,}. Put "
            "like values into one column."
        )
    names = tuple(encodable(str(key)) for key in keys)
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Table: two columns are called {twice[0]!r:.60}. Rename one.")
    return names


def _length(names: tuple[str, ...], columns: list[Any]) -> int:
    lengths: dict[int, str] = {}
    for name, column in zip(names, columns, strict=True):
        is_one = isinstance(column, str | bytes | Mapping) or getattr(column, "shape", None) == ()
        if is_one or not isinstance(column, Sized):
            raise TypeError(
                f"Table: the column {name!r:.60} is one {type(column).__name__}. Pass a list of "
                "its cells, or for a single row a list of one dict."
            )
        lengths.setdefault(len(column), name)
    if len(lengths) > 1:
        told = " and ".join(f"{name!r:.60} has {n:,}" for n, name in list(lengths.items())[:2])
        raise ValueError(f"Table: columns must have equally many cells, but {told}. Add Nones.")
    return next(iter(lengths), 0)


def _table(source: Any, columns: Iterable[str], rows: int, size: int) -> Table:
    table = Table.__new__(Table)
    table._source, table.columns, table._rows = source, tuple(columns), rows
    table._size, table._on_device = size, []
    return table


class TableRecord(Record, tag="table"):
    path: Annotated[str, path_pattern("tables", _SUFFIXES)]
    rows: Count
    columns: tuple[str, ...]


class TableType(ValueType[Table, TableRecord]):
    value_class, record, noun, plural = Table, TableRecord, "a table", "tables"
    version, queue_bytes, suffixes = 2, MAX_BYTES, _SUFFIXES

    def on_device(self, value: Table) -> list[OnDevice]:
        return value._on_device

    def to_record(self, value: Table, *paths: str) -> TableRecord:
        return TableRecord(paths[0], len(value), value.columns)

    def from_record(self, record: TableRecord, read: Read) -> Table:
        return _table(functools.partial(read, record.path), record.columns, record.rows, 0)

    def files(self, value: Table) -> list[ValueFile]:
        return [ValueFile(".parquet", value.to_parquet)]

    def size(self, value: Table) -> int:
        return value._size

    def brief(self, value: Table) -> str:
        return f"<table {len(value)}x{len(value.columns)}>"

    def pack(self, value: Table) -> Any:
        source = value._source
        data = source() if callable(source) else list(map(cells.pack_column, source))
        return data, value.columns, len(value), value._size

    def unpack(self, packed: Any) -> Table:
        data, columns, rows, size = packed
        if isinstance(data, bytes):
            return _table(functools.partial(bytes, data), columns, rows, len(data))
        return _table(list(map(cells.unpack_column, data)), columns, rows, size)
