"""Cutting a dataset into batches, and dealing those to the ranks.

An evaluation's batches are the same on any number of ranks, and batch b goes to rank
b % world_size. Every rank takes equally many *turns*; in the last, some have no batch of their own.
"""

from __future__ import annotations

import dataclasses
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from steplog.ranks import ShardSampler
from steplog.runners.collectives import of_each_rank
from steplog.runners.data.collation import Collated, Collator
from steplog.runners.results import on_host
from steplog.runtime.arguments import positive

#: These stand for the whole dataset, in some order and on some number of ranks.
_WHOLE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.DistributedSampler,
    ShardSampler,
)


def length_of(call: str, dataset: Any) -> int | None:
    """Return the number of examples of an indexed dataset, or None for a stream."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, Mapping | str) or not (indexed or isinstance(dataset, Iterable)):
        raise TypeError(
            f"{call}: expected a dataset, list or iterable of examples, got "
            f"{type(dataset).__name__}."
        )
    return len(dataset) if indexed and not isinstance(dataset, IterableDataset) else None


def _check_loader(loader: DataLoader[Any]) -> None:
    if loader.batch_size is None:
        raise ValueError("evaluate: this DataLoader has no batch_size. Pass its dataset instead.")
    if not isinstance(loader.dataset, IterableDataset) and not isinstance(loader.sampler, _WHOLE):
        raise ValueError(
            f"evaluate: takes every example once, so it cannot follow a "
            f"{type(loader.sampler).__name__}. Pass Subset(dataset, indices) instead."
        )


def _digest(example: Any) -> int:
    """Return a checksum of an example's numbers and text."""
    if isinstance(example, Mapping):
        example = list(example.values())
    if isinstance(example, list | tuple):
        return zlib.crc32(repr(list(map(_digest, example))).encode())
    if isinstance(example := on_host(example), np.ndarray | np.generic) and example.dtype != object:
        return zlib.crc32(example.tobytes())
    return zlib.crc32(ascii(example).encode()) if isinstance(example, int | float | str) else 0


class Turns:
    """Yields, for each turn, this rank's batch and whether it is its own or only a stand-in."""

    def __init__(
        self, dataset: Any, batch_size: int | None, collator: Collator, rank: int, world_size: int
    ) -> None:
        """A DataLoader gives its dataset, batch size, collate function and workers."""
        self._loader: dict[str, Any] = {}
        if isinstance(loader := dataset, DataLoader):
            _check_loader(loader)
            dataset, batch_size = loader.dataset, batch_size or loader.batch_size
            if collator.function is None and loader.collate_fn is not torch_data.default_collate:
                collator = dataclasses.replace(collator, function=loader.collate_fn)
            # Not `pin_memory`: `to_device` pins, in memory that a CUDA error cannot make fatal.
            self._loader = {
                name: getattr(loader, name) for name in ("num_workers", "worker_init_fn")
            }
        self._size = positive("evaluate", "batch_size", 32 if batch_size is None else batch_size)
        self._dataset = dataset
        self._collate = collator
        self._rank, self._world_size = rank, world_size
        #: The number of examples, if it is known.
        self.total = length_of("evaluate", dataset)
        #: The examples of all ranks in the turns so far.
        self.seen = 0

    def __iter__(self) -> Iterator[tuple[Collated, bool]]:
        return self._streamed() if self.total is None else self._indexed(self.total)

    def _streamed(self) -> Iterator[tuple[Collated, bool]]:
        span, start = self._size * self._world_size, self._size * self._rank
        stream = iter(self._dataset)  # Every rank reads all of it.
        examples = list(itertools.islice(stream, span))
        self._compare(len(examples), lambda: examples[0])
        while examples:
            self.seen += len(examples)
            own = examples[start : start + self._size]
            yield self._collate(own or examples[:1]), bool(own)
            examples = list(itertools.islice(stream, span))

    def _indexed(self, total: int) -> Iterator[tuple[Collated, bool]]:
        span, start = self._size * self._world_size, self._size * self._rank
        self._compare(total, lambda: self._dataset[0])
        firsts = range(start, total + start, span)
        indices = (list(range(first, min(first + self._size, total))) or [0] for first in firsts)
        batches: Iterable[Collated]
        if type(self._dataset) is torch_data.TensorDataset and self._collate.function is None:
            batches = (self._collate.rows(self._dataset.tensors, each) for each in indices)
        else:
            batches = DataLoader(
                self._dataset, batch_sampler=indices, collate_fn=self._collate, **self._loader
            )
        for first, batch in zip(firsts, batches, strict=True):
            self.seen = min(self.seen + span, total)
            yield batch, first < total

    def _compare(self, length: int, first: Callable[[], Any]) -> None:
        """Notice a dataset that has been sharded already."""
        if self._world_size == 1:
            return
        found = of_each_rank((length, length and _digest(first())), self._world_size)
        if len({length for length, _ in found}) > 1:
            raise ValueError(UNEQUAL)
        if len(set(found)) > 1 and not self._rank:
            warnings.warn(
                "evaluate: the ranks' first examples differ. Unless they are randomly augmented, "
                "the dataset is sharded already, and most examples will be left out. Pass the "
                "whole dataset on every rank.",
                stacklevel=4,
            )


UNEQUAL = (
    "evaluate: the ranks' datasets differ in length. Pass the whole dataset on every rank, since "
    "evaluate shards it, or pass local=True."
)
