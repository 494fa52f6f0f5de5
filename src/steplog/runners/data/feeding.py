"""A trainer's batches. Which examples a step gets depends on its number and the seed alone.

Epochs follow each other without a break, so every step has `batch_size` examples on any number of
ranks, and a resume needs no state but the step.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from steplog.runners.data.batches import length_of
from steplog.runners.data.collation import Collated, Collator
from steplog.runners.randomness import OwnRandom
from steplog.runtime.arguments import positive


class Feeding:
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        accumulate: int,
        collator: Collator,
        num_workers: int,
        seed: int,
        rank: int,
        world_size: int,
    ) -> None:
        if isinstance(dataset, DataLoader):
            raise TypeError(
                "Trainer.fit: pass the DataLoader's dataset, with batch_size, collate_fn and "
                "num_workers. The trainer shuffles and shards it, so that it can resume."
            )
        self._dataset, self._length = dataset, length_of("Trainer.fit", dataset)
        if self._length == 0:
            raise ValueError("Trainer.fit: the dataset is empty.")
        self._size = positive("Trainer.fit", "batch_size", batch_size)
        pieces = positive("Trainer.fit", "accumulate", accumulate) * world_size
        if batch_size < pieces:
            raise ValueError(
                f"Trainer.fit: batch_size={batch_size} counts all ranks' examples in a step, and "
                f"is too few for {accumulate} micro-batch(es) on {world_size} rank(s). Raise it."
            )
        own = range(rank * accumulate, (rank + 1) * accumulate)
        self._cuts = [slice(i * batch_size // pieces, (i + 1) * batch_size // pieces) for i in own]
        self._collate, self._workers, self._seed = collator, num_workers, seed
        self.micro_batch_size = -(-batch_size // pieces)

    def after(self, step: int) -> Iterator[list[Collated]]:
        """Yield this rank's micro-batches of each later step. Only a used-up generator ends it."""
        done = step * self._size
        if self._length is None:
            examples = itertools.islice(self._stream(), done, None)
            batches: Any = map(self._collate, self._cut(examples, OwnRandom(self._seed)))
        else:
            batches = iter(
                DataLoader(
                    self._dataset,
                    batch_sampler=self._cut(self._shuffled(self._length, done), nullcontext()),
                    collate_fn=self._collate,
                    num_workers=self._workers,
                    # Or it would draw from the global generator, and at other steps after a resume.
                    generator=torch.Generator().manual_seed(
                        hash((self._seed, done, self._cuts[0].start))
                    ),
                )
            )
        while micro_batches := list(itertools.islice(batches, len(self._cuts))):
            yield micro_batches

    def _cut(self, items: Iterator[Any], reading: Any) -> Iterator[list[Any]]:
        """A stream is read under generators of its own: it must repeat on each rank and resume."""
        while True:
            with reading:
                step = list(itertools.islice(items, self._size))
            if len(step) < self._size:
                return
            yield from (step[cut] for cut in self._cuts)

    def _shuffled(self, length: int, done: int) -> Iterator[int]:
        first, skipped = divmod(done, length)
        for epoch in itertools.count(first):
            order = np.random.default_rng([self._seed, epoch]).permutation(length)
            yield from map(int, order[skipped if epoch == first else 0 :])

    def _stream(self) -> Iterator[Any]:
        while first := list(itertools.islice(stream := iter(self._dataset), 1)):
            yield from itertools.chain(first, stream)
