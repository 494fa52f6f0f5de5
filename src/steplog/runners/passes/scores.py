"""Scores of a whole series against its references."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from steplog import meters
from steplog._base.process import is_instance

#: Leaves of outputs and references what counts, in the flat form that libraries take.
Counted = Callable[[Any, Any], tuple[Any, Any]]


def _takes_truth_first(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return next(iter(inspect.signature(function).parameters), "") in ("y_true", "labels_true")
    return False


def _positive_column(outputs: Any, references: Any) -> Any:
    """A binary score takes the probability of class 1 alone."""
    shapes = getattr(outputs, "shape", ()), getattr(references, "shape", None)
    return outputs[:, 1] if shapes == ((len(outputs), 2), (len(outputs),)) else outputs


def _call(function: Any, outputs: Any, references: Any, counted: Counted) -> Any:
    if any(is_instance(function, "torchmetrics", kind) for kind in ("Metric", "MetricCollection")):
        metric = function.clone().to("cpu")
        metric.reset()
        for each in metric.modules():  # It gets the whole set on each rank: nothing to merge.
            each._to_sync = each.sync_on_compute = each.dist_sync_on_step = False
        outputs, references = counted(outputs, references)
        if any(type(each).__name__.startswith("Binary") for each in metric.modules()):
            outputs = _positive_column(outputs, references)
        pair = (
            torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in (outputs, references)
        )
        metric.update(*pair)
        return metric.compute()
    if _takes_truth_first(function):  # scikit-learn's order
        outputs, references = counted(outputs, references)
        return function(references, _positive_column(outputs, references))
    if getattr(getattr(function, "func", function), "__module__", "").startswith("sacrebleu"):
        several = len(references) and not isinstance(references[0], str)
        streams = list(map(list, zip(*references, strict=True))) if several else [references]
        return function(outputs, streams)
    return function(outputs, references)


def score(
    name: str, function: Any, outputs: Any, references: Any, counted: Counted
) -> dict[str, float]:
    """Return a score by its name, or each item of a dict of scores as `name/key`."""
    first = references[0] if isinstance(references, list) and references else None
    if isinstance(first, int | float | np.number):
        references = np.array(references)
    result = _call(function, outputs, references, counted)
    items = (
        {f"{name}/{k}": v for k, v in result.items()}
        if isinstance(result, Mapping)
        else {name: result}
    )
    try:
        return {key: float(meters.scalar(getattr(v, "score", v))) for key, v in items.items()}
    except TypeError as error:
        raise TypeError(
            f'The score "{name}" must be a number or a dict of numbers: {error}'
        ) from None
