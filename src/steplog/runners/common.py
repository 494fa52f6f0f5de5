"""What the runners of this package share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from steplog.runners.executors import BaseRunner
from steplog.runners.models import ModelPart
from steplog.runners.parts import Fetch, GenericModelPart
from steplog.runners.results import on_host

#: Takes a batch's outputs, and returns one output for each of them.
Postprocess: TypeAlias = Callable[[Any], Any] | None


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in float32, unless it is in float64."""
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def mean_probability(log_probabilities: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the logarithm of the mean of the sessions' probabilities."""
    first = log_probabilities[0]
    if len(log_probabilities) == 1:
        return first
    stacked = torch.stack([each.to(first.device) for each in log_probabilities])
    peak = stacked.amax(0).nan_to_num(nan=math.nan, neginf=0.0)
    return peak + (stacked - peak).exp().mean(0).log()  # exact where the sessions agree


def mask_of(decoder: Any) -> Fetch | None:
    return getattr(decoder, "output_mask", None)


def is_positional(tensor: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Say whether the tensor has a vector for each of the mask's positions."""
    return mask is not None and tensor.ndim > mask.ndim and tensor.shape[: mask.ndim] == mask.shape


def unpadded(tensor: torch.Tensor, mask: torch.Tensor | None) -> Any:
    """Return each example's positions that are not padding, if the tensor has one for each."""
    if mask is None or not is_positional(tensor, mask):
        return on_host(tensor)
    return [row[keep] for row, keep in zip(on_host(tensor), on_host(mask != 0), strict=True)]


class Runner(BaseRunner):
    """A runner of this package: it has a default decoder, and a `postprocess`."""

    def __init__(
        self, output_series: str, decoder: GenericModelPart | None, postprocess: Postprocess
    ) -> None:
        super().__init__(output_series, ModelPart() if decoder is None else decoder)
        self._postprocess = postprocess

    def finished(self, outputs: Any) -> Any:
        if self._postprocess is None:
            return outputs
        processed = self._postprocess(outputs)
        if len(processed) != len(outputs):
            raise ValueError(
                f'The postprocess of "{self.output_series}" turned a batch of {len(outputs)} '
                f"outputs into {len(processed)}. It must return one for each."
            )
        return processed
