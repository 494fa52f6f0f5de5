"""Bringing the ranks' results together in dataset order, and streaming outputs to a file."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from steplog import meters
from steplog.runners.collectives import of_each_rank
from steplog.runners.data.batches import UNEQUAL
from steplog.runners.results import ExecutionResult
from steplog.store.format.schema import spelled

#: Turns after which a streamed evaluation writes its outputs.
_TURNS_A_WRITE = 16


class Done(NamedTuple):
    """One batch: its size, each runner's result, and its references."""

    size: int
    results: list[ExecutionResult]
    references: dict[Any, Any]


class Collector:
    """Every rank calls `add` once a turn, and `finish` gives each of them all batches in order."""

    def __init__(
        self,
        series: Sequence[str],
        rank: int,
        world_size: int,
        output: str | os.PathLike[str] | None,
        kept: Collection[str],
    ) -> None:
        """With `output`, outputs go to that file, and only the series in `kept` stay in memory."""
        self._series, self._world_size, self._kept = series, world_size, kept
        self._streams = output is not None
        self._path = Path(output) if output is not None and rank == 0 else None
        self._index = 0
        self._own: list[Done | None] = []
        self._all: list[Done] = []
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._partial = self._path.with_name(f"{self._path.name}.partial")
            self._partial.write_bytes(b"")

    def add(self, done: Done | None) -> None:
        self._own.append(done)
        if self._streams and len(self._own) >= _TURNS_A_WRITE:
            self._gather()

    def finish(self) -> list[Done]:
        self._gather()
        if self._path is not None:
            self._partial.replace(self._path)
        return self._all

    def _gather(self) -> None:
        by_rank, self._own = of_each_rank(self._own, self._world_size), []
        if len(set(map(len, by_rank))) > 1:
            raise ValueError(UNEQUAL)
        for done in filter(None, itertools.chain(*zip(*by_rank, strict=True))):
            if self._path is not None:
                self._write(done)
            if self._streams:
                results = [
                    result if name in self._kept else dataclasses.replace(result, outputs=[])
                    for name, result in zip(self._series, done.results, strict=True)
                ]
                done = done._replace(results=results)
            self._all.append(done)

    def _write(self, done: Done) -> None:
        lines: list[dict[str, Any]] = [{"index": self._index + at} for at in range(done.size)]
        self._index += done.size
        for name, result in zip(self._series, done.results, strict=True):
            outputs = [] if result.outputs is None else result.outputs
            if len(outputs) not in (0, done.size):
                raise ValueError(
                    f'evaluate: "{name}" has {len(outputs)} outputs for a batch of {done.size}. A '
                    "file needs one for each example."
                )
            for line, item in zip(lines, spelled(meters.plain(outputs)), strict=False):
                line[name] = item
        with self._partial.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(lines))
