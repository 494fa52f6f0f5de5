"""Exact sharding of a data set over ranks."""

import operator
from collections.abc import Iterator, Sized

from steplog.ranks.identity import get_rank, get_world_size


class ShardSampler:
    """This rank's indices of `dataset`: rank, rank + world_size, and so on.

    Every index goes to exactly one rank. Unlike `DistributedSampler` it never pads, so shards
    may differ in length by one, and a metric over all ranks is that of the whole set.
    `rank` and `world_size` default to this process's, at the time of use.
    """

    def __init__(
        self, dataset: Sized, *, rank: int | None = None, world_size: int | None = None
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"ShardSampler: expected a data set with a length, got {type(dataset).__name__}. "
                "Shard a stream with itertools.islice(stream, get_rank(), None, get_world_size())."
            )
        self._dataset = dataset
        self._rank = rank
        self._world_size = world_size
        self._indices()

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices())

    def __len__(self) -> int:
        return len(self._indices())

    def _indices(self) -> range:
        rank = get_rank() if self._rank is None else operator.index(self._rank)
        size = get_world_size() if self._world_size is None else operator.index(self._world_size)
        if not 0 <= rank < size:
            raise ValueError(
                f"ShardSampler: got rank={rank} and world_size={size}. "
                "Pass both, with 0 <= rank < world_size."
            )
        return range(rank, len(self._dataset), size)
