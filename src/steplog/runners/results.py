"""What a runner gives for a batch, and how batches add up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from steplog.meters import AverageMeter, DistributionMeter
from steplog.values import Histogram


@dataclass
class ExecutionResult:
    """A runner's outputs, one for each example, with its losses as means over `weight`.

    Summaries are dicts by name, or None: of numbers; of arrays or `Histogram`s; and of `Image`s.
    `weight` defaults to the number of outputs, or 1 if there are none.
    """

    outputs: Any
    losses: Sequence[Any]
    scalar_summaries: Mapping[str, Any] | None
    histogram_summaries: Mapping[str, Any] | None
    image_summaries: Mapping[str, Any] | None
    weight: Any = None

    def __post_init__(self) -> None:
        if self.weight is None:
            self.weight = (0 if self.outputs is None else len(self.outputs)) or 1


def on_host(data: Any) -> Any:
    """Return `data` with its tensors as NumPy arrays of their own, which frees activations."""
    if isinstance(data, torch.Tensor):
        narrow = data.is_floating_point() and data.element_size() < 4
        return data.detach().to("cpu", torch.float32 if narrow else None, copy=True).numpy()
    if type(data) in (list, tuple):
        return type(data)(map(on_host, data))
    if type(data) is dict:
        return {key: on_host(item) for key, item in data.items()}
    return data


def detached(result: ExecutionResult) -> ExecutionResult:
    """Return the result as it is kept: without tensors, and with its histograms binned."""
    histograms = result.histogram_summaries
    return ExecutionResult(
        on_host(result.outputs),
        [float(loss) for loss in result.losses or ()],
        result.scalar_summaries and {k: float(v) for k, v in result.scalar_summaries.items()},
        histograms and {name: _histogram([values]) for name, values in histograms.items()},
        result.image_summaries and on_host(dict(result.image_summaries)),
        float(result.weight),
    )


def _histogram(parts: list[Any]) -> Histogram:
    first = parts[0]
    if all(isinstance(part, Histogram) and part.edges == first.edges for part in parts):
        counts = np.sum([part.counts for part in parts], axis=0)
        sums = [part.sum for part in parts]
        total = None if None in sums else math.fsum(sums)
        return Histogram(first.edges, counts, total, sum(part.nonfinite for part in parts))
    meter = DistributionMeter()
    for part in parts:
        if isinstance(part, Histogram):
            meter._log_bins(part.edges, part.counts, part.mean * part.count, part.nonfinite)
        else:
            meter.log(part)
    return Histogram(**meter.compute())


def concatenate(batches: Iterable[Any]) -> Any:
    """Join batches of outputs: as one array if they are arrays of one shape, else as a list."""
    filled = [batch for batch in batches if batch is not None and len(batch)]
    if all(isinstance(batch, np.ndarray) for batch in filled) and (
        len({batch.shape[1:] for batch in filled}) == 1
    ):
        return np.concatenate(filled)
    items = [item for batch in filled for item in batch]
    arrays = all(isinstance(item, np.ndarray) for item in items)
    return np.stack(items) if arrays and len({item.shape for item in items}) == 1 else items


def reduce_execution_results(execution_results: Iterable[ExecutionResult]) -> ExecutionResult:
    """Concatenate outputs, take weighted means of losses and scalars, and merge histograms.

    Of images, each name's first is kept. Results without losses do not count in the losses.
    """
    results = list(execution_results)
    sizes = {len(result.losses) for result in results if result.losses is not None} - {0}
    if len(sizes) > 1:
        raise ValueError(f"The results have {sorted(sizes)} losses. Reduce each runner's apart.")
    losses = [AverageMeter() for _ in range(max(sizes, default=0))]
    scalars: dict[str, AverageMeter] = {}
    histograms: dict[str, list[Any]] = {}
    images: dict[str, Any] = {}
    for result in results:
        given = () if result.losses is None else result.losses
        for meter, loss in zip(losses, given, strict=False):
            meter.log(loss, result.weight)
        for name, scalar in (result.scalar_summaries or {}).items():
            scalars.setdefault(name, AverageMeter()).log(scalar, result.weight)
        for name, values in (result.histogram_summaries or {}).items():
            histograms.setdefault(name, []).append(values)
        images = {**(result.image_summaries or {}), **images}

    def mean(meter: AverageMeter) -> float:
        return float(meter.compute()) if meter.count else math.nan

    return ExecutionResult(
        concatenate(on_host(result.outputs) for result in results),
        list(map(mean, losses)),
        {name: mean(meter) for name, meter in scalars.items()} or None,
        {name: _histogram(parts) for name, parts in histograms.items()} or None,
        images or None,
        sum(float(result.weight) for result in results),
    )
