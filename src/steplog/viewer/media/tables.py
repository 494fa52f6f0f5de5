"""Stored tables, searched and sorted here, so that the page holds only the rows that it shows.

Tables that have the same prompts, in any order, can be paired: their rows then stay together,
and what they share is shown once. Otherwise each is searched and sorted by itself.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np

from steplog._base.escaping import spell
from steplog.store.format.arrow import pa, pq
from steplog.values import TYPES, cells
from steplog.viewer.media.files import ServedFile, content_type
from steplog.viewer.media.items import TEXT_CHARACTERS, cut

import pyarrow.compute as pc  # isort: skip (after the check of pyarrow)

#: A column of texts that are shorter than this on average gets no more room than they need.
_SHORT_TEXT = 24
#: Rows in another order are paired by a column with so many different texts, or with no repeats.
_FEWEST_PROMPTS = 4
_STRINGS = "string", "large_string"


class TableQuery(NamedTuple):
    search: str
    sort: str
    descending: bool
    #: Of paired tables, the one whose column `sort` is.
    side: int
    pair: bool
    offset: int
    rows: int


class OpenTable:
    """One table's file in memory. `where` are the parameters of a request that name it."""

    def __init__(self, data: bytes, where: dict[str, str]) -> None:
        table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        self.columns = {
            n: _plain(c) for n, c in zip(table.column_names, table.columns, strict=True)
        }
        self.rows, self.size, self._where = len(table), 2 * table.nbytes, where

    @functools.cached_property
    def _texts(self) -> dict[str, Any]:
        return {name: _as_text(column) for name, column in self.columns.items()}

    def kind(self, name: str) -> str:
        column = self.columns[name]
        if _is_number(column.type) or cells.holds_media(column.type):
            return "number" if _is_number(column.type) else "media"
        length = pc.mean(pc.binary_length(self._texts[name])).as_py() or 0
        return "short" if length < _SHORT_TEXT else "text"

    def distinct(self, name: str) -> int:
        return int(pc.count_distinct(self._texts[name]).as_py())

    def matches(self, search: str) -> np.ndarray:
        found = np.full(self.rows, not search)
        for texts in self._texts.values() if search else ():
            has = pc.match_substring(texts, search, ignore_case=True)
            found |= has.fill_null(False).to_numpy()
        return found

    def order(self, name: str, descending: bool) -> np.ndarray:
        """Equal cells keep their order, and NaNs and missing ones come last."""
        if name not in self.columns:
            return np.arange(self.rows)
        column = self.columns[name]
        has_order = _is_number(column.type) or pa.types.is_temporal(column.type)
        keys = column if has_order else self._texts[name]
        order = pc.array_sort_indices(keys, "descending" if descending else "ascending")
        return np.asarray(order.to_numpy(), np.intp)

    def cells(self, name: str, rows: np.ndarray, room: int) -> list[Any]:
        column = self.columns[name]
        if cells.holds_media(column.type):
            found = zip(rows.tolist(), column.take(rows).to_pylist(), strict=True)
            return [self._media(name, row, cell, room) for row, cell in found]
        if pa.types.is_floating(column.type):
            return [x and spell(x) for x in column.take(rows).to_pylist()]
        return [text and cut(text, room) for text in self._texts[name].take(rows).to_pylist()]

    def _media(self, name: str, row: int, cell: Any, room: int) -> list[dict[str, Any]] | None:
        def described(place: int, item: dict[str, Any]) -> dict[str, Any]:
            fields = {"type": item["type"], "caption": cut(item["caption"] or "", room)}
            if item["bytes"] is None:
                return fields
            query = urlencode(self._where | {"column": name, "row": row, "item": place})
            return fields | {"url": f"api/cell?{query}", "content": content_type(_file_name(item))}

        return cell and [described(i, item) for i, item in enumerate(_listed(cell)) if item]

    def file(self, name: str, row: int, place: int) -> ServedFile | None:
        """That of a cell, or of the item at `place` in a cell that is a list."""
        column = self.columns.get(name)
        if column is None or row >= self.rows or not cells.holds_media(column.type):
            return None
        for item in _listed(column[row].as_py())[place : place + 1]:
            if item and (data := item["bytes"]) is not None:
                return ServedFile(_file_name(item), len(data), lambda a, b: bytes(data[a:b]))
        return None


def page(tables: Sequence[OpenTable], query: TableQuery) -> dict[str, Any]:
    shared, places = _pairing(tables)
    paired = query.pair and bool(shared)
    found = [table.matches(query.search) for table in tables]
    orders = [table.order(query.sort, query.descending) for table in tables]
    if paired:
        side = min(query.side, len(tables) - 1)
        matches = np.any([has[own] for has, own in zip(found, places, strict=True)], axis=0)
        is_sorted = query.sort in tables[side].columns
        pairs = np.argsort(places[side])[orders[side]] if is_sorted else places[0]
        chosen = [own[pairs[matches[pairs]]] for own in places]
    else:
        chosen = [order[has[order]] for order, has in zip(orders, found, strict=True)]
    # Past the end, as after going to a step with fewer rows, it gives the last page.
    last = max(0, max(map(len, chosen)) - 1) // query.rows * query.rows
    offset = min(query.offset, last)
    room = max(200, TEXT_CHARACTERS // query.rows // max(1, sum(len(t.columns) for t in tables)))

    def part(table: OpenTable, rows: np.ndarray, names: list[str]) -> dict[str, Any]:
        shown = rows[offset : offset + query.rows]
        columns = [
            {"name": name, "kind": table.kind(name), "cells": table.cells(name, shown, room)}
            for name in names
        ]
        return {"total": table.rows, "found": len(rows), "rows": shown.tolist(), "columns": columns}

    return {
        "offset": offset,
        "pairable": bool(shared),
        "shared": part(tables[0], chosen[0], shared) if paired else None,
        "tables": [
            part(table, rows, [name for name in table.columns if not (paired and name in shared)])
            for table, rows in zip(tables, chosen, strict=True)
        ],
    }


def _pairing(tables: Sequence[OpenTable]) -> tuple[list[str], list[np.ndarray]]:
    """The shared columns, and for each table its row beside each row of the first."""
    first = tables[0]
    if len(tables) < 2 or any(table.rows != first.rows for table in tables):
        return [], []
    if shared := _shared(tables, places := [np.arange(first.rows)] * len(tables)):
        return shared, places
    for name, column in first.columns.items():
        if str(column.type) in _STRINGS or pa.types.is_list(column.type):  # A prompt, or a chat.
            # A label such as "correct" would pair rows that have nothing to do with each other.
            if first.distinct(name) < max(2, min(first.rows, _FEWEST_PROMPTS)):
                continue
            ranks = np.argsort(first.order(name, False))
            places = [table.order(name, False)[ranks] for table in tables]
            if name in (shared := _shared(tables, places)):
                return shared, places
    return [], []


def _shared(tables: Sequence[OpenTable], places: Sequence[np.ndarray]) -> list[str]:
    """The columns that all have alike, if one of them tells rows apart and is no measurement."""
    first, others = tables[0], list(zip(tables, places, strict=True))[1:]
    alike = [
        name
        for name, column in first.columns.items()
        if not pa.types.is_floating(column.type)
        and all(name in t.columns and column.equals(t.columns[name].take(own)) for t, own in others)
    ]
    names_rows = (
        not _is_number(column.type) and (len(column) == 1 or not column[1:].equals(column[:-1]))
        for column in map(first.columns.get, alike)
        if column is not None
    )
    return alike if first.rows and any(names_rows) else []


def _is_number(type: Any) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type))


def _plain(column: Any) -> Any:
    """Of a type that all of Arrow's functions take."""
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    if str(column.type) == "string_view":
        return column.cast(pa.large_string())
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column


def _as_text(column: Any) -> Any:
    if _is_number(column.type) or str(column.type) in _STRINGS:
        return column.cast(pa.large_string())
    if cells.holds_media(column.type):
        texts: list[Any] = cells.as_texts(column)
    else:
        texts = [x if x is None else _readable(cells.as_json(x)) for x in column.to_pylist()]
    return pa.chunked_array([pa.array(texts, pa.large_string())])


def _readable(cell: Any) -> str:
    """As JSON, except that a chat and other records keep the line breaks of their texts."""
    if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
        return "\n\n".join(map(_readable, cell))
    if isinstance(cell, dict):
        fields = {key: item for key, item in cell.items() if item is not None}
        if fields.keys() == {"role", "content"}:
            fields = {fields["role"]: fields["content"]} if type(fields["role"]) is str else fields
        return "\n".join(f"{key}: {_readable(item)}" for key, item in fields.items())
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else str(cell)


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _file_name(item: dict[str, Any]) -> str:
    """A type or a format that steplog does not write gives a file that is only for download."""
    kind, suffix = TYPES.get(item["type"]), f".{item['format']}"
    return f"{kind.plural}/cell{suffix}" if kind and suffix in kind.suffixes else "table/cell"
