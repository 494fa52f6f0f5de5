"""The columns that say, in a table of many runs, which run a row is of and what its config is.

They are constant within a run, so all its rows share one short block of memory. A hundred config
keys then cost a table of millions of rows next to nothing.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from steplog._base.escaping import encodable
from steplog.analysis.survey import Compared
from steplog.store.format.arrow import from_numbers, from_texts, pa

_TEXT_BLOCK, _INDEX_BLOCK = 8192, 65_536  # rows

Defuse = Callable[[str], str]


class RunColumns:
    """`run`, `label` and a dictionary-encoded `config.<key>` for each key that any run has."""

    def __init__(self, runs: Sequence[Compared], guard: Defuse = str) -> None:
        """`guard` is applied to all text."""
        self._texts = [(guard(encodable(r.facts.path)), guard(encodable(r.label))) for r in runs]
        keys = dict.fromkeys(key for run in runs for key in run.config)
        self._settings = {
            guard(f"config.{key}"): _encoded([run.config.get(key) for run in runs], guard)
            for key in keys
        }
        self._indices = cache(_index_block)

    @property
    def names(self) -> list[str]:
        return ["run", "label", *self._settings]

    def around(self, table: pa.Table, run: int) -> pa.Table:
        """`table`, whose rows are of the run at that index, between these columns."""
        rows = len(table)
        texts = [from_texts([text.encode()] * min(rows, _TEXT_BLOCK)) for text in self._texts[run]]
        settings = [
            pa.DictionaryArray.from_arrays(self._indices(indices[run]), values, safe=False)
            for values, indices in self._settings.values()
        ]
        before, after = ([_repeated(block, rows) for block in each] for each in (texts, settings))
        names = [*self.names[:2], *table.column_names, *self._settings]
        return pa.table([*before, *table.columns, *after], names=names)


def _index_block(index: int | None) -> pa.Array:
    if index is None:
        return pa.nulls(_INDEX_BLOCK, pa.int32())
    return from_numbers(np.full(_INDEX_BLOCK, index, np.int32))


def _repeated(block: pa.Array, rows: int) -> pa.ChunkedArray:
    whole, rest = divmod(rows, len(block) or 1)
    return pa.chunked_array([block] * whole + [block[:rest]] * (rest > 0 or not whole))


def _encoded(settings: list[Any], guard: Defuse) -> tuple[pa.Array, list[int | None]]:
    """The distinct values in ascending order, and each run's index among them."""
    given = [value for value in settings if value is not None]
    kinds = set(map(type, given))
    if kinds == {bool}:
        kind = pa.bool_()
    elif kinds == {int} and all(-(2**63) <= value < 2**63 for value in given):
        kind = pa.int64()
    elif kinds and kinds <= {int, float} and all(map(_fits_a_float, given)):
        kind = pa.float64()
    else:
        kind = pa.string()
        settings = [None if value is None else guard(_as_text(value)) for value in settings]
    values = sorted({value for value in settings if value is not None})
    places = {value: place for place, value in enumerate(values)}
    return pa.array(values, kind), [places.get(value) for value in settings]


def _fits_a_float(value: float) -> bool:
    """NaN does not, since pandas refuses it as a category."""
    return value == value if isinstance(value, float) else abs(value) <= 2**53


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
